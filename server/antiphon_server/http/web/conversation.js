// One session with the server: its settings, the audio that goes in, and its orderly end.

import { Call } from "./call.js";
import { CallReplies } from "./call-replies.js";
import { Delivery } from "./delivery.js";
import { clock } from "./format.js";
import { Link } from "./link.js";
import { encode, RATE_HZ, samplesToMs } from "./pcm.js";
import { serverProblem } from "./problems.js";
import { Replies } from "./replies.js";
import { Turns } from "./turns.js";

const DEFAULT_VOICE = "alloy";
const SILENCE_MS = 500;
// People let go of the button on their last syllable, so a little more is sent.
const RELEASE_TAIL_SAMPLES = 0.2 * RATE_HZ;
// A call's sound travels apart from its events, so a commit waits this long for it to arrive.
const CALL_LAG_SAMPLES = 0.2 * RATE_HZ;
const FILE_CHUNK_SAMPLES = RATE_HZ;
const FILE_CHUNKS_IN_FLIGHT = 4;
const LAST_WORDS_DEADLINE_MS = 15_000;
const PLAY_OUT_DEADLINE_MS = 4000;
const PLAY_OUT_POLL_MS = 50;
// Stop becomes Start when the end has come, which must be too late for a second tap.
const SHORTEST_END_MS = 500;
// The problems that say only that the session is gone.
const ENDINGS = ["session_resume_expired", "call_ended"];

export class Conversation {
  /** The share of a file that has been sent, or null when none is being sent. */
  fileProgress = null;
  ending = false;
  /** The push-to-talk button is down. */
  held = false;
  #link;
  #lagSamples;
  #microphone = null;
  #turns;
  #replies;
  #delivery;
  #listener;
  #settings;
  #sentSamples = 0;
  // An agent's file may fix how turns end, whatever the page asks for.
  #agentsDetection = null;
  // Audio has been sent that only our commit will end.
  #ownsTurn = false;
  #tailSamples = 0;
  #releasedAtMs = null;
  #reportedError = false;
  #ended = null;

  /**
   * Over the socket at `address`, or with none, over WebRTC through `api` with `secret`.
   * `listener` has `onChange()`, `onProblem(problem)` and `onClosed(problem or undefined)`.
   */
  constructor({ address, api, secret }, settings, captions, listener) {
    this.#listener = listener;
    const linkListener = {
      onEvent: (event) => this.#onEvent(event),
      onState: () => {
        this.#delivery.update();
        listener.onChange();
      },
      onClosed: (problem) => this.#onClosed(problem),
    };
    this.isCall = !address;
    this.#link = this.isCall ? new Call(api, secret, linkListener) : new Link(address, linkListener);
    this.#replies = new (this.isCall ? CallReplies : Replies)(this.#link, captions, listener.onChange);
    this.#lagSamples = this.isCall ? CALL_LAG_SAMPLES : 0;
    this.#turns = new Turns(captions);
    this.#delivery = new Delivery(this.#link, captions);
    this.configure(settings);
  }

  get linkState() {
    return this.#link.state;
  }

  get replying() {
    return this.#replies.active;
  }

  get transcribingFile() {
    return this.#turns.transcribingFile;
  }

  get player() {
    return this.#replies.player;
  }

  configure(settings) {
    const before = this.#settings;
    this.#settings = settings;
    if (settings.transcribeOnly && before && !before.transcribeOnly) this.interrupt();
    if (this.fileProgress !== null) return this.#sendSettings();
    if (before?.pushToTalk && !settings.pushToTalk) this.#commit();
    this.#sendSettings();
    this.#gateMicrophone();
    if (settings.pushToTalk && before && !before.pushToTalk) this.finishTurn();
  }

  /** A call sends the microphone's own track. A socket sends the chunks that `hear` is given. */
  useMicrophone(microphone) {
    if (!this.isCall) return;
    this.#microphone = microphone;
    this.#gateMicrophone();
    this.#link.transmit(microphone.track);
  }

  /** Takes a chunk from the microphone. `takeFrame` gives a picture to go with it, or null. */
  hear(samples, takeFrame) {
    if (this.ending || this.fileProgress !== null) return;
    const { pushToTalk } = this.#settings;
    if (pushToTalk && !this.held && this.#tailSamples <= 0) return;
    this.#append(samples, takeFrame());
    this.#delivery.hear(samples);
    this.#ownsTurn = pushToTalk;
    if (pushToTalk && !this.held) {
      this.#tailSamples -= samples.length;
      this.#gateMicrophone();
      if (this.#tailSamples <= 0) this.#commit();
    }
  }

  hold(held) {
    if (held === this.held || (held && (!this.#settings.pushToTalk || this.fileProgress !== null))) return;
    this.held = held;
    this.#tailSamples = RELEASE_TAIL_SAMPLES + this.#lagSamples;
    this.#releasedAtMs = held ? null : performance.now();
    if (held) this.interrupt();
    if (held && this.isCall) this.#sendSettings();
    this.#gateMicrophone();
    this.#listener.onChange();
  }

  /** Ends the turn under way when no more audio will come to end it. */
  async finishTurn() {
    if (this.fileProgress !== null) return;
    this.#commit();
    if (this.isCall) return; // The server hears silence, and ends the turn itself.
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
  async sendFile(name, samples) {
    this.fileProgress = 0;
    await this.#endOpenTurn();
    this.#sendSettings();
    this.#link.send("input_audio_buffer.clear");
    // Every earlier turn has its id after this, so the next new one is the file's.
    await this.#link.sync();
    const file = { name, wasCut: false };
    const caption = this.ending ? null : this.#turns.expectFile(file);
    let sent = 0;
    for (let chunk = 0; sent < samples.length && !this.ending; chunk++) {
      this.#append(samples.subarray(sent, sent + FILE_CHUNK_SAMPLES));
      this.#ownsTurn = true;
      sent += FILE_CHUNK_SAMPLES;
      if (chunk % FILE_CHUNKS_IN_FLIGHT === 0) {
        this.fileProgress = (chunk * FILE_CHUNK_SAMPLES) / samples.length;
        this.#listener.onChange();
        await this.#link.sync();
      }
    }
    file.wasCut = sent < samples.length;
    if (file.wasCut) caption?.addFault(`Only ${lengthOf(sent)} of ${name}'s ${lengthOf(samples.length)} was sent.`);
    this.#commit();
    this.fileProgress = null;
    this.#sendSettings();
    this.#listener.onChange();
  }

  /** Falls silent at once, and closes when the last words have their captions. Resolves then. */
  end() {
    return (this.#ended ??= this.#end());
  }

  /** Closes at once, for a page that is going away. */
  leave() {
    this.#link.close();
  }

  async #end() {
    if (this.#link.state !== "open") return this.#link.close();
    this.ending = true;
    if (this.isCall) this.#link.silence();
    const deadline = setTimeout(() => this.#link.close(), LAST_WORDS_DEADLINE_MS);
    const lateEnough = pause(SHORTEST_END_MS);
    await this.#endOpenTurn();
    await this.#link.sync();
    await this.#turns.settled();
    await lateEnough;
    await this.#link.sync();
    clearTimeout(deadline);
    this.#link.close();
  }

  // Leaves no turn open and no reply on its way.
  async #endOpenTurn() {
    this.interrupt();
    if (this.isCall) await pause(samplesToMs(this.#lagSamples));
    this.#commit({ answer: false });
    await this.#link.sync();
    if (this.#turns.speaking) this.#link.send("input_audio_buffer.commit");
    this.interrupt();
  }

  #commit({ answer = !this.ending } = {}) {
    const wasPressed = this.#tailSamples > 0 || this.#ownsTurn;
    if (this.#ownsTurn) this.#link.send("input_audio_buffer.commit", { response_create: answer });
    this.#ownsTurn = this.held = false;
    this.#tailSamples = 0;
    if (this.isCall && wasPressed) this.#sendSettings();
    this.#gateMicrophone();
  }

  #append(samples, frame = null) {
    if (this.isCall && !frame) return;
    this.#sentSamples += samples.length;
    const audio = this.isCall ? "" : encode(samples);
    this.#link.send("input_audio_buffer.append", { audio, ...(frame && { video_frames: [frame] }) });
  }

  #gateMicrophone() {
    if (this.#microphone) this.#microphone.paused = this.#settings.pushToTalk && this.#tailSamples <= this.#lagSamples;
  }

  #sendSettings() {
    const { transcribeOnly, instructions, voice, pushToTalk } = this.#settings;
    // A call's track never stops. Between presses, detection keeps its silence from the recogniser.
    const manualTurns = this.fileProgress !== null || (pushToTalk && (!this.isCall || this.#tailSamples > 0));
    const turn_detection = manualTurns ? null : { type: "server_vad", silence_duration_ms: SILENCE_MS };
    const audio = { input: { turn_detection }, output: { voice: voice || DEFAULT_VOICE } };
    const type = transcribeOnly ? "transcription" : "realtime";
    this.#link.send("session.update", { session: { type, instructions, audio } });
  }

  #onEvent(event) {
    this.#reportedError = event.type === "error";
    switch (event.type) {
      case "session.updated":
        if (this.#settings.agent) this.#agentsDetection = event.session.audio.input.turn_detection;
        break;
      case "input_audio_buffer.overlap_started":
        this.player.duck(true);
        break;
      case "input_audio_buffer.overlap_dismissed":
      case "input_audio_buffer.cleared":
        this.player.duck(false);
        break;
      case "input_audio_buffer.speech_started":
        this.player.duck(false);
        this.#replies.interrupt();
        break;
      case "input_audio_buffer.speech_stopped": {
        // The turn's audio includes the silence that ended it, and more has been sent since.
        const silenceMs = this.#agentsDetection?.silence_duration_ms ?? SILENCE_MS;
        const agoMs = silenceMs + (this.isCall ? 0 : samplesToMs(this.#sentSamples) - event.audio_end_ms);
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
        if (this.ending || (this.held && !this.#agentsDetection)) this.interrupt();
        break;
      case "error":
        // A call cannot know whether any of its sound came before a commit. An agent may end turns itself.
        if ((this.isCall || this.#settings.agent) && event.error.code === "input_audio_buffer_commit_empty") break;
        this.#listener.onProblem(serverProblem(event.error));
        break;
    }
    this.#turns.onEvent(event);
    this.#replies.onEvent(event);
  }

  async #onClosed(problem) {
    this.ending = true;
    if (problem?.code === "call_ended" && !this.isCall) await this.#playOut();
    this.#turns.close();
    this.#replies.close();
    this.#delivery.update();
    // An error that came last is the cause, and says more than the ending after it.
    if (problem && !(this.#reportedError && ENDINGS.includes(problem.code))) this.#listener.onProblem(problem);
    this.#listener.onClosed(problem);
  }

  // A server that hangs up after its last words can only estimate when the loudspeaker has said them.
  async #playOut() {
    this.#listener.onChange();
    const deadlineMs = performance.now() + PLAY_OUT_DEADLINE_MS;
    while (this.replying && performance.now() < deadlineMs) await pause(PLAY_OUT_POLL_MS);
  }
}

function pause(ms) {
  return new Promise((resolve) => setTimeout(resolve, ms));
}

function lengthOf(samples) {
  return clock(1000 * Math.ceil(samples / RATE_HZ));
}
