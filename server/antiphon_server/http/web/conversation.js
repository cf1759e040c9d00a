// One session with the server: its settings, the audio that goes in, and its orderly end.

import { Link } from "./link.js";
import { encode, RATE_HZ, samplesToMs } from "./pcm.js";
import { serverProblem } from "./problems.js";
import { Replies } from "./replies.js";
import { Turns } from "./turns.js";

const DEFAULT_VOICE = "alloy";
const SILENCE_MS = 500;
// People let go of the button on their last syllable, so a little more is sent.
const RELEASE_TAIL_SAMPLES = 0.2 * RATE_HZ;
const FILE_CHUNK_SAMPLES = RATE_HZ;
const FILE_CHUNKS_IN_FLIGHT = 4;
const LAST_WORDS_DEADLINE_MS = 15_000;

export class Conversation {
  /** The share of a file that has been sent, or null when none is being sent. */
  fileProgress = null;
  ending = false;
  /** The push-to-talk button is down. */
  held = false;
  #link;
  #turns;
  #replies;
  #listener;
  #settings;
  #sentSamples = 0;
  // Audio has been sent that only our commit will end.
  #ownsTurn = false;
  #tailSamples = 0;
  #releasedAtMs = null;
  #reportedError = false;

  /** `listener` has `onChange()`, `onProblem(problem)` and `onClosed()`. */
  constructor(address, settings, captions, listener) {
    this.#listener = listener;
    this.#link = new Link(address, {
      onEvent: (event) => this.#onEvent(event),
      onState: listener.onChange,
      onClosed: (problem) => this.#onClosed(problem),
    });
    this.#turns = new Turns(captions);
    this.#replies = new Replies(this.#link, captions, listener.onChange);
    this.configure(settings);
  }

  get linkState() {
    return this.#link.state;
  }

  get replying() {
    return this.#replies.active;
  }

  get player() {
    return this.#replies.player;
  }

  configure(settings) {
    const before = this.#settings;
    this.#settings = settings;
    if (settings.transcribeOnly && before && !before.transcribeOnly) this.interrupt();
    if (this.fileProgress !== null) return;
    if (before?.pushToTalk && !settings.pushToTalk) this.#commit();
    this.#sendSettings(settings.pushToTalk);
    if (settings.pushToTalk && before && !before.pushToTalk) this.finishTurn();
  }

  /** Takes a chunk from the microphone. `takeFrame` gives a picture to go with it, or null. */
  hear(samples, takeFrame) {
    if (this.ending || this.fileProgress !== null) return;
    const { pushToTalk } = this.#settings;
    if (pushToTalk && !this.held && this.#tailSamples <= 0) return;
    this.#append(samples, takeFrame());
    this.#ownsTurn = pushToTalk;
    if (pushToTalk && !this.held) {
      this.#tailSamples -= samples.length;
      if (this.#tailSamples <= 0) this.#commit();
    }
  }

  hold(held) {
    if (held === this.held || (held && (!this.#settings.pushToTalk || this.fileProgress !== null))) return;
    this.held = held;
    this.#tailSamples = RELEASE_TAIL_SAMPLES;
    this.#releasedAtMs = held ? null : performance.now();
    if (held) this.interrupt();
    this.#listener.onChange();
  }

  /** Ends the turn under way when no more audio will come to end it. */
  async finishTurn() {
    if (this.fileProgress !== null) return;
    this.#commit();
    const sentSamples = this.#sentSamples;
    await this.#link.sync();
    if (this.#sentSamples !== sentSamples || this.ending) return;
    if (this.#turns.speaking) this.#link.send("input_audio_buffer.commit", { response_create: true });
    else this.#link.send("input_audio_buffer.clear");
  }

  interrupt() {
    this.#replies.interrupt();
    this.#link.send("output_audio_buffer.clear");
  }

  /** Sends a recording as one turn, as fast as the server takes it. The microphone waits. */
  async sendFile(samples) {
    this.fileProgress = 0;
    await this.#endOpenTurn();
    this.#sendSettings(true);
    this.#link.send("input_audio_buffer.clear");
    for (let chunk = 0; chunk * FILE_CHUNK_SAMPLES < samples.length && !this.ending; chunk++) {
      const start = chunk * FILE_CHUNK_SAMPLES;
      this.#append(samples.subarray(start, start + FILE_CHUNK_SAMPLES));
      this.#ownsTurn = true;
      if (chunk % FILE_CHUNKS_IN_FLIGHT === 0) {
        this.fileProgress = start / samples.length;
        this.#listener.onChange();
        await this.#link.sync();
      }
    }
    this.#commit();
    this.#sendSettings(this.#settings.pushToTalk);
    this.fileProgress = null;
    this.#listener.onChange();
  }

  /** Falls silent at once, and closes when the last words have their captions. */
  async end() {
    if (this.ending || this.#link.state !== "open") return this.#link.close();
    this.ending = true;
    const deadline = setTimeout(() => this.#link.close(), LAST_WORDS_DEADLINE_MS);
    await this.#endOpenTurn();
    await this.#link.sync();
    await this.#turns.settled();
    await this.#link.sync();
    clearTimeout(deadline);
    this.#link.close();
  }

  // Leaves no turn open and no reply on its way.
  async #endOpenTurn() {
    this.#commit({ answer: false });
    this.interrupt();
    await this.#link.sync();
    if (this.#turns.speaking) this.#link.send("input_audio_buffer.commit");
    this.interrupt();
  }

  #commit({ answer = !this.ending } = {}) {
    if (this.#ownsTurn) this.#link.send("input_audio_buffer.commit", { response_create: answer });
    this.#ownsTurn = this.held = false;
    this.#tailSamples = 0;
  }

  #append(samples, frame = null) {
    this.#sentSamples += samples.length;
    this.#link.send("input_audio_buffer.append", { audio: encode(samples), ...(frame && { video_frames: [frame] }) });
  }

  #sendSettings(manualTurns) {
    const { transcribeOnly, instructions, voice } = this.#settings;
    const turn_detection = manualTurns ? null : { type: "server_vad", silence_duration_ms: SILENCE_MS };
    const audio = { input: { turn_detection }, output: { voice: voice || DEFAULT_VOICE } };
    const type = transcribeOnly ? "transcription" : "realtime";
    this.#link.send("session.update", { session: { type, instructions, audio } });
  }

  #onEvent(event) {
    this.#reportedError = event.type === "error";
    switch (event.type) {
      case "input_audio_buffer.speech_started":
        this.#replies.interrupt();
        break;
      case "input_audio_buffer.speech_stopped": {
        // The turn's audio includes the silence that ended it, and more has been sent since.
        const agoMs = samplesToMs(this.#sentSamples) - event.audio_end_ms + SILENCE_MS;
        const detected = !this.ending && this.fileProgress === null && !this.#settings.pushToTalk;
        if (detected) this.#turns.endedAt(event.item_id, performance.now() - agoMs);
        break;
      }
      case "input_audio_buffer.committed":
        if (this.#releasedAtMs !== null) this.#turns.endedAt(event.item_id, this.#releasedAtMs);
        this.#releasedAtMs = null;
        break;
      case "response.created":
        this.#replies.begin(event.response.id, this.#turns.takeUnanswered());
        if (this.ending || this.held) this.interrupt();
        break;
      case "error":
        this.#listener.onProblem(serverProblem(event.error));
        break;
    }
    this.#turns.onEvent(event);
    this.#replies.onEvent(event);
  }

  #onClosed(problem) {
    this.ending = true;
    this.#turns.close();
    this.#replies.close();
    // An error that came last is the cause, and says more than the failure to resume after it.
    if (problem && !(this.#reportedError && problem.code === "session_resume_expired")) {
      this.#listener.onProblem(problem);
    }
    this.#listener.onClosed();
  }
}
