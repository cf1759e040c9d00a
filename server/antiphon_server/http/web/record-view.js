// One recorded call: its facts, and a playhead that its waveforms and its transcript both follow.

import { byId, element } from "./dom.js";
import { clock, dayAndTime } from "./format.js";
import { RecordPlayer } from "./record-player.js";
import { Transcript } from "./record-transcript.js";
import { Waveforms } from "./record-waveforms.js";
import { on, showProblem } from "./view.js";

const TRANSPORTS = {
  realtime: "WebSocket",
  webrtc: "WebRTC",
  live: "Live",
  phone: "Telephone",
  uploads: "Upload",
  speech: "Speech request",
};
const KEY_STEPS_MS = { ArrowLeft: -5000, ArrowDown: -5000, ArrowRight: 5000, ArrowUp: 5000 };
// These take Space for themselves.
const CONTROLS = "button, summary, select, input:not([type=range])";

export class RecordView {
  #api;
  #player = null;
  #waveforms;
  #transcript;

  constructor(api) {
    this.#api = api;
    const position = byId("position");
    on(byId("play"), "click", () => this.#player.toggle());
    on(position, "input", () => this.#seek(position.valueAsNumber));
    on(position, "keydown", (event) => {
      if (!Object.hasOwn(KEY_STEPS_MS, event.key) || event.altKey) return;
      event.preventDefault();
      this.#seek(this.#player.positionMs + KEY_STEPS_MS[event.key]);
    });
    on(byId("waveforms"), "click", ({ clientX }) => this.#player.play(this.#waveforms.timeAt(clientX)));
    on(byId("record"), "keydown", (event) => {
      if (event.key !== " " || event.target.matches(CONTROLS)) return;
      event.preventDefault();
      if (!event.repeat) this.#player.toggle();
    });
  }

  /** `signal` is aborted when the call is no longer shown. */
  show(call, signal) {
    showFacts(call);
    const loadAudio = (fromMs, toMs, signal) => this.#api.recordAudio(call.id, fromMs, toMs, signal);
    this.#player = new RecordPlayer(call.duration_ms, loadAudio, () => this.#follow(), showProblem);
    this.#waveforms = new Waveforms(call, (query) => this.#api.recordPeaks(call.id, query, signal));
    this.#transcript = new Transcript(call, {
      play: (fromMs) => this.#player.play(fromMs),
      loadModelInput: (responseId) => this.#api.modelInput(call.id, responseId, signal),
    });
    byId("transcript").replaceChildren(this.#transcript.node);
    byId("position").max = call.duration_ms;
    byId("record").hidden = false;
    byId("record").scrollTop = byId("transcript").scrollTop = 0;
    this.#follow();
  }

  close() {
    this.#player?.close();
    this.#player = null;
    byId("record").hidden = true;
    byId("transcript").replaceChildren();
  }

  #seek(toMs) {
    this.#player.seek(toMs);
    this.#transcript.reveal(this.#player.positionMs);
  }

  #follow() {
    const { positionMs, durationMs, isPlaying } = this.#player;
    byId("play").ariaLabel = isPlaying ? "Pause" : "Play";
    byId("play").classList.toggle("playing", isPlaying);
    byId("position").value = positionMs;
    byId("position").ariaValueText = `${clock(positionMs)} of ${clock(durationMs)}`;
    byId("elapsed").textContent = clock(positionMs);
    this.#waveforms.follow(positionMs).catch(showProblem);
    this.#transcript.follow(positionMs, isPlaying);
  }
}

function showFacts(call) {
  byId("record-title").textContent = dayAndTime(call.started_at);
  const facts = [clock(call.duration_ms), call.agent, TRANSPORTS[call.transport] ?? call.transport, `${call.engine} engine`, call.id];
  byId("record-facts").textContent = facts.filter(Boolean).join(" · ");
  const cautions = [
    call.status === "in_progress" && "This call is still going on. Refresh to see the rest.",
    call.status === "incomplete" && `This record is incomplete. ${call.incomplete_reason ?? ""}`,
    call.withheld && "This key may not see the agent's settings and tools.",
    call.simulated && "This call was simulated, so its words are made up.",
  ];
  byId("record-cautions").replaceChildren(...cautions.filter(Boolean).map((text) => element("p", {}, text)));
}
