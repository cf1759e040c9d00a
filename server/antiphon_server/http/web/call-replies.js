// The assistant's side of a WebRTC call. The server plays each reply, and says where it was cut.

import { Reply } from "./reply.js";

const TICK_MS = 100;
// The last packet and the last event travel apart, so a reply this near its end counts as played.
const END_SLACK_MS = 200;

/** The page never sees a call's audio, so it follows the server's buffer by the clock. */
class CallReply extends Reply {
  playing = false;
  /** The server has yet to say which words were heard. */
  inDoubt = false;
  lostSound = false;
  // When all the audio that has come will have been played. Null until it starts.
  #endsAtMs = null;

  /** Its sound has not ended, or has not begun. */
  get active() {
    return this.playing || !this.status;
  }

  queue(durationMs) {
    this.audioMs += durationMs;
    if (this.playing) this.#endsAtMs = Math.max(this.#endsAtMs, performance.now()) + durationMs;
  }

  start() {
    this.playing = true;
    this.#endsAtMs = performance.now() + this.audioMs;
    this.sounded(performance.now());
  }

  playedMs(atMs) {
    return this.#endsAtMs === null ? 0 : this.audioMs - Math.max(0, this.#endsAtMs - atMs);
  }
}

export class CallReplies {
  #call;
  #captions;
  #onChange;
  #replies = [];
  #ticker = setInterval(() => this.#tick(), TICK_MS);

  constructor(call, captions, onChange) {
    this.#call = call;
    this.#captions = captions;
    this.#onChange = onChange;
  }

  get player() {
    return this.#call;
  }

  get active() {
    return this.#replies.some(({ active }) => active);
  }

  begin(id, askedAtMs) {
    this.#replies.push(new CallReply(id, this.#captions.add("assistant"), askedAtMs));
    this.#onChange();
  }

  onEvent(event) {
    const responseId = event.response_id ?? event.response?.id;
    const itemId = event.item_id ?? event.item?.id;
    const reply = this.#replies.findLast((each) => (responseId ? each.id === responseId : each.itemId === itemId));
    if (!reply) return;
    switch (event.type) {
      case "response.content_part.added":
        reply.itemId = itemId;
        break;
      case "response.output_audio_transcript.delta":
        reply.addText(event.delta);
        break;
      case "output_audio_buffer.queued":
        reply.queue(event.duration_ms);
        break;
      case "response.done":
        reply.finish(event.response);
        this.#settle(reply);
        break;
      case "output_audio_buffer.started":
        reply.start();
        break;
      case "output_audio_buffer.stopped":
        reply.playing = false;
        if (reply.status === "completed") reply.showPlayed(Infinity);
        this.#settle(reply);
        break;
      case "output_audio_buffer.cleared":
        reply.playing = false;
        this.#settle(reply);
        break;
      case "conversation.item.truncated":
        reply.caption.note("interrupted");
        this.#askWhatWasHeard(reply);
        break;
      case "conversation.item.retrieved":
        reply.inDoubt = false;
        reply.caption.strikeAfter(event.item.content[0].transcript);
        break;
    }
    this.#onChange();
  }

  /** The server stops the sound. */
  interrupt() {}

  close() {
    clearInterval(this.#ticker);
    for (const reply of this.#replies) {
      const playedMs = reply.playedMs(this.#call.lastSoundAtMs);
      // A server that shuts down plays a finished reply to its end, after its last event.
      const playedOut = reply.status === "completed" && playedMs > reply.audioMs - END_SLACK_MS;
      if (reply.playing && playedOut) reply.showPlayed(Infinity);
      else if (reply.active || reply.inDoubt || reply.caption.hasUnplayed) reply.abandon(playedMs);
    }
  }

  #tick() {
    const { state, lastSoundAtMs } = this.#call;
    for (const reply of this.#replies.filter(({ playing }) => playing)) {
      if (state !== "resuming") {
        reply.showPlayed(reply.playedMs(performance.now()));
        continue;
      }
      reply.strike(reply.playedMs(lastSoundAtMs));
      if (!reply.lostSound) reply.caption.addFault("The connection dropped, so part of this was not heard.");
      reply.lostSound = true;
    }
  }

  // A reply that did not complete has words without audio. One that failed still plays what it has.
  #settle(reply) {
    if (reply.itemId && !reply.active && reply.status !== "completed") this.#askWhatWasHeard(reply);
  }

  #askWhatWasHeard(reply) {
    reply.inDoubt = true;
    this.#call.send("conversation.item.retrieve", { item_id: reply.itemId });
  }
}
