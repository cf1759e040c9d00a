// A recorded call's two waveforms. A long call shows only the stretch that holds the playhead.

import { byId, element } from "./dom.js";
import { clock } from "./format.js";

const LONGEST_STRETCH_MS = 120_000;
const BARS = 240;
const FULL_PEAK = 255;

export class Waveforms {
  #durationMs;
  #marks;
  #loadPeaks;
  #stretchMs;
  #fromMs = null;

  /** `loadPeaks(query)` gives each channel's peaks. */
  constructor(call, loadPeaks) {
    this.#durationMs = call.duration_ms;
    this.#stretchMs = Math.max(1, Math.min(LONGEST_STRETCH_MS, call.duration_ms));
    this.#loadPeaks = loadPeaks;
    this.#marks = [
      ...call.tools.map((tool) => ({ atMs: tool.start_ms, kind: "tool", title: tool.name })),
      ...call.overlaps
        .filter(({ interrupted }) => interrupted)
        .map((overlap) => ({ atMs: overlap.decided_ms, kind: "interruption", title: `Interrupted: ${overlap.reason}` })),
      ...call.errors.map((error) => ({ atMs: error.at_ms, kind: "error", title: error.message })),
    ];
  }

  /** The time under a point of the screen. */
  timeAt(clientX) {
    const { left, width } = byId("waveforms").getBoundingClientRect();
    return this.#fromMs + (this.#stretchMs * (clientX - left)) / width;
  }

  /** Moves the playhead, and draws another stretch if it has left this one. */
  async follow(positionMs) {
    const fromMs = Math.min(positionMs - (positionMs % this.#stretchMs), Math.max(0, this.#durationMs - this.#stretchMs));
    const isDrawn = fromMs === this.#fromMs;
    this.#fromMs = fromMs;
    byId("waveforms").style.setProperty("--playhead", this.#place(positionMs));
    if (!isDrawn) await this.#draw(fromMs, fromMs + this.#stretchMs);
  }

  async #draw(fromMs, toMs) {
    const marks = this.#marks.filter(({ atMs }) => atMs >= fromMs && atMs <= toMs);
    byId("marks").replaceChildren(
      ...marks.map(({ atMs, kind, title }) => {
        const mark = element("i", { className: kind, title });
        mark.style.left = this.#place(atMs);
        return mark;
      }),
    );
    byId("ruler").replaceChildren(...[fromMs, (fromMs + toMs) / 2, toMs].map((ms) => element("span", {}, clock(ms))));
    drawPeaks({ caller: [], reply: [] }, 1);
    if (!this.#durationMs) return;
    const peaks = await this.#loadPeaks({ count: BARS, from_ms: fromMs, to_ms: toMs });
    // A call may outlast its audio.
    if (fromMs === this.#fromMs) drawPeaks(peaks, (peaks.to_ms - peaks.from_ms) / this.#stretchMs);
  }

  #place(ms) {
    return `${(100 * (ms - this.#fromMs)) / this.#stretchMs}%`;
  }
}

/** `share` is how much of the width they fill. */
function drawPeaks(peaks, share) {
  for (const channel of ["caller", "reply"]) {
    const path = byId(`${channel}-peaks`);
    // The square root keeps a quiet caller in sight beside a loud voice.
    const heights = peaks[channel].map((peak) => Math.max(0.02, Math.sqrt(peak / FULL_PEAK)).toFixed(2));
    path.parentNode.setAttribute("viewBox", `0 -1 ${heights.length / share || 1} 2`);
    path.setAttribute("d", heights.map((height, index) => `M${index + 0.5} -${height}V${height}`).join(""));
  }
}
