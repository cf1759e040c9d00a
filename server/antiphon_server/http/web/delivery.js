// Shows speech that has not reached the server, and says so if it never does.

import { levelOf } from "./microphone.js";

// About -40 dB, which is above a quiet room once the browser has suppressed its noise.
const SPEECH_LEVEL = 1 / 3;

export class Delivery {
  #link;
  #captions;
  #spokeAtMs = -Infinity;
  #waiting = null;

  constructor(link, captions) {
    this.#link = link;
    this.#captions = captions;
  }

  /** Takes each chunk of the microphone that is meant for the server. */
  hear(samples) {
    if (levelOf(samples) > SPEECH_LEVEL) this.#spokeAtMs = performance.now();
    if (this.#link.state === "resuming") this.update();
  }

  /** Call it whenever the link's state changes. */
  update() {
    const { state, deliveredUpToMs, resends } = this.#link;
    if (["resuming", "closed"].includes(state) && this.#spokeAtMs > deliveredUpToMs) {
      this.#waiting ??= this.#captions.add("user", "waiting for the connection");
    }
    if (state === "resuming") return;
    const isLost = state === "closed" || !resends;
    this.#waiting?.finish(isLost ? "Not delivered: what was said here did not reach the server." : "");
    this.#waiting = null;
  }
}
