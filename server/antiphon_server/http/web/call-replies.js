// The assistant's side of a WebRTC call. The server plays each reply, and says where it was cut.

import { Reply } from "./reply.js";

// The page never sees a call's audio, so it places words by a usual pace, and by how far ahead of
// their sound the server sends them. That matters only if the server is lost in mid-reply.
const USUAL_MS_PER_CHAR = 70;
const TEXT_LEAD_MS = 3000;

class CallReply extends Reply {
  startedAtMs = null;
  playing = false;
  /** The server has yet to say which words were heard. */
  inDoubt = false;

  playedMs(nowMs) {
    return nowMs - (this.startedAtMs ?? nowMs);
  }
}

export class CallReplies {
  #call;
  #captions;
  #onChange;
  #replies = [];

  constructor(call, captions, onChange) {
    this.#call = call;
    this.#captions = captions;
    this.#onChange = onChange;
  }

  get player() {
    return this.#call;
  }

  get active() {
    return this.#replies.some(({ status, playing }) => playing || !status);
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
      case "response.output_audio_transcript.delta": {
        const latestMs = reply.playedMs(performance.now()) + TEXT_LEAD_MS;
        reply.addText(event.delta, Math.min(reply.lengthChars * USUAL_MS_PER_CHAR, latestMs));
        break;
      }
      case "response.done":
        reply.finish(event.response);
        if (reply.itemId && reply.status !== "completed") this.#askWhatWasHeard(reply);
        break;
      case "output_audio_buffer.started":
        reply.playing = true;
        reply.startedAtMs = performance.now();
        reply.sounded(reply.startedAtMs);
        break;
      case "output_audio_buffer.stopped":
      case "output_audio_buffer.cleared":
        reply.playing = false;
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
    for (const reply of this.#replies) {
      // A server that shuts down plays a finished reply to its end, after its last event.
      const wasCut = reply.playing && !this.#call.endedByServer;
      if (wasCut || reply.inDoubt || !reply.status) reply.abandon(reply.playedMs(this.#call.lastSoundAtMs));
    }
  }

  #askWhatWasHeard(reply) {
    reply.inDoubt = true;
    this.#call.send("conversation.item.retrieve", { item_id: reply.itemId });
  }
}
