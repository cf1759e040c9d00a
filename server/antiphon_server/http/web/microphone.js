// The microphone, as chunks of samples at the socket's rate.

import { RATE_HZ } from "./pcm.js";
import { deviceProblem, insecureOrigin, Problem } from "./problems.js";

const CHUNK_SAMPLES = RATE_HZ / 25;
const QUIETEST_DB = -60;
// Without echo cancellation, a reply from the loudspeaker would interrupt itself.
const CONSTRAINTS = { channelCount: 1, echoCancellation: true, noiseSuppression: true, autoGainControl: true };

export class Microphone {
  #context = null;
  #track = null;
  #muted = false;
  #paused = false;

  /** `onLost(problem)` is called if the device goes away. */
  async open(onChunk, onLost) {
    if (!isSecureContext) throw insecureOrigin();
    try {
      const stream = await navigator.mediaDevices.getUserMedia({ audio: CONSTRAINTS });
      [this.#track] = stream.getAudioTracks();
      this.#track.onended = () =>
        onLost(new Problem("The microphone was disconnected", "Connect it again, then unmute.", "microphone"));
      const context = (this.#context = new AudioContext());
      await context.audioWorklet.addModule(new URL("capture-worklet.js", import.meta.url));
      const capture = new AudioWorkletNode(context, "capture", {
        channelCount: 1,
        channelCountMode: "explicit",
        processorOptions: { rateHz: RATE_HZ, chunkSamples: CHUNK_SAMPLES },
      });
      capture.port.onmessage = ({ data }) => this.#track && onChunk(this.#track.enabled ? data : data.fill(0));
      // Its output is silent, but a node that leads nowhere may not be run.
      context.createMediaStreamSource(stream).connect(capture).connect(context.destination);
    } catch (error) {
      this.close();
      throw deviceProblem("microphone", error);
    }
  }

  get track() {
    return this.#track;
  }

  /** A muted microphone gives silence, so that the server can end the turn under way. */
  get muted() {
    return this.#muted;
  }

  set muted(muted) {
    this.#muted = muted;
    this.#enable();
  }

  /** Silent too, but by the page's choice and not the user's. */
  set paused(paused) {
    this.#paused = paused;
    this.#enable();
  }

  close() {
    this.#track?.stop();
    this.#context?.close();
    this.#track = this.#context = null;
  }

  #enable() {
    if (this.#track) this.#track.enabled = !this.#muted && !this.#paused;
  }
}

/** Loudness from 0 to 1, on a decibel scale. */
export function levelOf(samples) {
  const power = samples.reduce((sum, sample) => sum + sample * sample, 0) / samples.length;
  return Math.min(1, Math.max(0, 1 - (10 * Math.log10(power)) / QUIETEST_DB));
}
