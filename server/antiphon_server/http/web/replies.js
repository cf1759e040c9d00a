// The assistant's side: plays each reply, tells the server what was played, and captions it.

import { decode } from "./pcm.js";
import { Player } from "./player.js";

const TICK_MS = 100;
const ACK_INTERVAL_MS = 500;

export class Replies {
  #link;
  #captions;
  #onChange;
  #player;
  #ticker = setInterval(() => this.#tick(), TICK_MS);
  // By response id, until the reply has both ended on the server and fallen silent here.
  #replies = new Map();
  // Captions by item id, until the server has said which of their words were heard.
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

  /** `askedAtMs` is when the user last finished speaking, if that turn is unanswered. */
  begin(id, askedAtMs) {
    const caption = this.#captions.add("assistant");
    const track = this.#player.add();
    this.#replies.set(id, { id, caption, track, askedAtMs, itemId: null, status: null, ackedMs: 0, cutAtMs: null });
    this.#onChange();
  }

  onEvent(event) {
    const reply = this.#replies.get(event.response_id ?? event.response?.id);
    switch (event.type) {
      case "input_audio_buffer.overlap_started":
        this.#player.duck(true);
        break;
      case "input_audio_buffer.overlap_dismissed":
      case "input_audio_buffer.speech_started":
      case "input_audio_buffer.cleared":
        this.#player.duck(false);
        break;
      case "response.content_part.added":
        reply.itemId = event.item_id;
        break;
      case "response.output_audio_transcript.delta":
        reply.caption.append(event.delta);
        break;
      case "response.output_audio.delta":
        if (reply.track) this.#player.push(reply.track, decode(event.delta));
        break;
      case "response.done":
        this.#onDone(reply, event.response);
        break;
      case "conversation.item.retrieved":
        this.#inDoubt.get(event.item.id)?.strikeAfter(event.item.content[0].transcript);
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
    const unsettled = [...this.#replies.values()].map(({ caption }) => caption);
    for (const caption of [...unsettled, ...this.#inDoubt.values()]) {
      caption.finish("The conversation ended before all of this was played.");
    }
    this.#player.close();
  }

  #onDone(reply, { status, status_details: details }) {
    reply.status = status;
    reply.caption.finish(status === "failed" ? `The reply failed: ${details.error.message}` : "");
    if (status === "incomplete") reply.caption.note("reached its length limit");
    if (!reply.track) {
      this.#settle(reply);
    } else if (status === "cancelled") {
      this.#silence(reply);
    } else {
      reply.track.complete = true;
      this.#tick();
    }
  }

  #tick() {
    this.#player.advance();
    for (const reply of this.#replies.values()) {
      const { track, askedAtMs } = reply;
      if (!track) continue;
      const playedMs = this.#player.playedMs(track);
      if (playedMs && askedAtMs !== null) {
        reply.caption.noteDelay("answered", track.soundsAtMs - askedAtMs);
        reply.askedAtMs = null;
      }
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
    if (!finished) reply.cutAtMs = playedMs;
    this.#acknowledge(reply, playedMs);
    if (reply.status) this.#settle(reply);
    this.#onChange();
  }

  // The server decides which words were heard, so the caption shows what the model will remember.
  #settle({ id, itemId, caption, status, cutAtMs }) {
    this.#replies.delete(id);
    if (!itemId || (cutAtMs === null && status === "completed")) return;
    if (cutAtMs !== null) {
      caption.note("interrupted");
      this.#link.send("conversation.item.truncate", { item_id: itemId, content_index: 0, audio_end_ms: cutAtMs });
    }
    this.#inDoubt.set(itemId, caption);
    this.#link.send("conversation.item.retrieve", { item_id: itemId });
  }
}
