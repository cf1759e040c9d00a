// The assistant's side on a socket: plays each reply, tells the server what was played, and captions it.

import { decode, samplesToMs } from "./pcm.js";
import { Player } from "./player.js";
import { Reply } from "./reply.js";

const TICK_MS = 100;
const ACK_INTERVAL_MS = 500;

class PlayedReply extends Reply {
  /** Null once it has fallen silent. */
  track = null;
  ackedMs = 0;
  wasCut = false;
}

export class Replies {
  #link;
  #captions;
  #onChange;
  #player;
  #ticker = setInterval(() => this.#tick(), TICK_MS);
  // By response id, until the reply has both ended on the server and fallen silent here.
  #replies = new Map();
  // By item id, until the server has said which of their words were heard.
  #inDoubt = new Map();

  constructor(link, captions, onChange) {
    this.#link = link;
    this.#captions = captions;
    this.#onChange = onChange;
    this.#player = new Player(onChange);
  }

  get player() {
    return this.#player;
  }

  get active() {
    return [...this.#replies.values()].some(({ track }) => track);
  }

  begin(id, askedAtMs) {
    const reply = new PlayedReply(id, this.#captions.add("assistant"), askedAtMs);
    reply.track = this.#player.add();
    this.#replies.set(id, reply);
    this.#onChange();
  }

  onEvent(event) {
    const reply = this.#replies.get(event.response_id ?? event.response?.id);
    switch (event.type) {
      case "response.content_part.added":
        reply.itemId = event.item_id;
        break;
      case "response.output_audio_transcript.delta":
        reply.addText(event.delta);
        break;
      case "response.output_audio.delta": {
        const samples = decode(event.delta);
        reply.audioMs += samplesToMs(samples.length);
        if (reply.track) this.#player.push(reply.track, samples);
        break;
      }
      case "response.done":
        this.#onDone(reply, event.response);
        break;
      case "conversation.item.retrieved":
        this.#inDoubt.get(event.item.id)?.caption.strikeAfter(event.item.content[0].transcript);
        this.#inDoubt.delete(event.item.id);
        break;
    }
  }

  /** Stops the sound now. Whatever is still on its way for these replies is never played. */
  interrupt() {
    for (const reply of this.#replies.values()) {
      if (reply.track) this.#silence(reply);
    }
  }

  close() {
    clearInterval(this.#ticker);
    this.interrupt();
    for (const reply of [...this.#replies.values(), ...this.#inDoubt.values()]) {
      reply.abandon(reply.ackedMs);
    }
    this.#player.close();
  }

  #onDone(reply, response) {
    reply.finish(response);
    if (!reply.track) {
      this.#settle(reply);
    } else if (reply.status === "cancelled") {
      this.#silence(reply);
    } else {
      reply.track.complete = true;
      this.#tick();
    }
  }

  #tick() {
    this.#player.advance();
    for (const reply of this.#replies.values()) {
      const { track } = reply;
      if (!track) continue;
      const playedMs = this.#player.playedMs(track);
      if (playedMs) reply.sounded(track.soundsAtMs);
      reply.showPlayed(playedMs);
      if (this.#player.hasFinished(track)) this.#silence(reply);
      else if (playedMs - reply.ackedMs >= ACK_INTERVAL_MS) this.#acknowledge(reply, playedMs);
    }
  }

  #acknowledge(reply, playedMs) {
    reply.ackedMs = playedMs;
    this.#link.send("playback.ack", { response_id: reply.id, played_ms: playedMs });
  }

  #silence(reply) {
    const finished = this.#player.hasFinished(reply.track);
    const playedMs = this.#player.playedMs(reply.track);
    this.#player.remove(reply.track);
    reply.track = null;
    reply.wasCut = !finished;
    if (finished && reply.status === "completed") reply.showPlayed(Infinity);
    else reply.strike(playedMs);
    this.#acknowledge(reply, playedMs);
    if (reply.status) this.#settle(reply);
    this.#onChange();
  }

  // The server decides which words were heard, so the caption shows what the model will remember.
  #settle(reply) {
    const { id, itemId, caption, status, wasCut, ackedMs } = reply;
    this.#replies.delete(id);
    if (!itemId || (!wasCut && status === "completed")) return;
    if (wasCut) {
      caption.note("interrupted");
      this.#link.send("conversation.item.truncate", { item_id: itemId, content_index: 0, audio_end_ms: ackedMs });
    }
    this.#inDoubt.set(itemId, reply);
    this.#link.send("conversation.item.retrieve", { item_id: itemId });
  }
}
