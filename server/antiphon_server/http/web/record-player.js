// Plays a recorded call from any point. Its audio is fetched in pieces, so its length costs nothing.

import { decodeChannels } from "./audio-file.js";
import { RATE_HZ } from "./pcm.js";
import { Player } from "./player.js";

const PIECE_MS = 5000;
const TICK_MS = 50;
const WAV_HEADER_BYTES = 44;

export class RecordPlayer {
  positionMs = 0;
  #loadAudio;
  #onChange;
  #onProblem;
  #player = null;
  // One stretch of playing, from a press to a pause or a seek.
  #run = null;

  /** `loadAudio(fromMs, toMs, signal)` gives a WAV file's bytes. */
  constructor(durationMs, loadAudio, onChange, onProblem) {
    this.durationMs = durationMs;
    this.#loadAudio = loadAudio;
    this.#onChange = onChange;
    this.#onProblem = onProblem;
  }

  get isPlaying() {
    return Boolean(this.#run);
  }

  play(fromMs) {
    this.#stop();
    this.#moveTo(fromMs);
    // Made on a press, since a browser allows no sound before one.
    this.#player ??= new Player(() => {});
    this.#player.unblock();
    this.#run = {
      track: this.#player.add(),
      fromMs: this.positionMs,
      loadedToMs: this.positionMs,
      isLoading: false,
      loading: new AbortController(),
      ticker: setInterval(() => this.#tick(), TICK_MS),
    };
    this.#tick();
  }

  toggle() {
    if (!this.#run) return this.play(this.positionMs < this.durationMs ? this.positionMs : 0);
    this.#stop();
    this.#onChange();
  }

  seek(toMs) {
    if (this.#run) return this.play(toMs);
    this.#moveTo(toMs);
    this.#onChange();
  }

  close() {
    this.#stop();
    this.#player?.close();
  }

  #moveTo(ms) {
    this.positionMs = Math.min(Math.max(0, Math.round(ms)), this.durationMs);
  }

  #stop() {
    if (!this.#run) return;
    const { track, loading, ticker } = this.#run;
    clearInterval(ticker);
    loading.abort();
    this.#player.remove(track);
    this.#run = null;
  }

  #tick() {
    const run = this.#run;
    run.track.complete = run.loadedToMs === this.durationMs;
    this.#player.advance();
    this.#moveTo(run.fromMs + this.#player.playedMs(run.track));
    if (this.#player.hasFinished(run.track)) {
      this.#stop();
      this.#moveTo(this.durationMs);
    } else if (!run.track.complete && !run.isLoading && run.loadedToMs - this.positionMs < PIECE_MS) {
      this.#loadPiece(run);
    }
    this.#onChange();
  }

  async #loadPiece(run) {
    const toMs = Math.min(run.loadedToMs + PIECE_MS, this.durationMs);
    run.isLoading = true;
    try {
      const wav = await this.#loadAudio(run.loadedToMs, toMs, run.loading.signal);
      const samples = await mixOf(wav, toMs - run.loadedToMs);
      if (run !== this.#run) return;
      this.#player.push(run.track, samples);
      Object.assign(run, { loadedToMs: toMs, isLoading: false });
    } catch (problem) {
      if (run !== this.#run) return;
      this.toggle();
      this.#onProblem(problem);
    }
  }
}

/** A call may outlast its audio, and the rest is then silence. */
async function mixOf(wav, durationMs) {
  const [caller = [], reply = []] = wav.byteLength > WAV_HEADER_BYTES ? await decodeChannels(wav) : [];
  return new Float32Array((durationMs * RATE_HZ) / 1000).map((_, index) => (caller[index] ?? 0) + (reply[index] ?? 0));
}
