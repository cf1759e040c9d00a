// Plays replies end to end on the audio clock, and knows how much of each has been played.

import { RATE_HZ, samplesToMs } from "./pcm.js";

// Sound begins when this much is in hand, so a voice that falters after its first chunk leaves no
// gap, and a fast one is not delayed. It grows when playback runs dry, and shrinks when it does not.
const MIN_CUSHION_MS = 250;
const MAX_CUSHION_MS = 1000;
// Time for the audio thread to learn of a chunk before it is due.
const LEAD_SAMPLES = 0.05 * RATE_HZ;
// A chunk that is due sooner than this would start late, and overlap the next.
const TOO_LATE_SAMPLES = 0.01 * RATE_HZ;
// Audio further ahead stays in a list, since every scheduled node costs the audio thread time.
const HORIZON_SAMPLES = 10 * RATE_HZ;
// The volume while the server decides whether a sound is an interruption, and the fade to it.
export const DUCKED_GAIN = 0.3;
const FADE_S = 0.03;

/** One reply's audio. */
class Track {
  /** No more audio will come. */
  complete = false;
  /** When its first sample sounds, on the clock of `performance.now()`. */
  soundsAtMs = null;
  waiting = [];
  scheduled = [];
  retiredSamples = 0;
  ranDry = false;
}

export class Player {
  #context = new AudioContext({ sampleRate: RATE_HZ });
  #volume = new GainNode(this.#context);
  #tracks = [];
  #cushionMs = MIN_CUSHION_MS;
  // The frame of the audio clock at which all that is scheduled has been played.
  #endFrame = 0;

  constructor(onBlockedChange) {
    this.#context.onstatechange = onBlockedChange;
    this.#volume.connect(this.#context.destination);
  }

  duck(ducked) {
    this.#volume.gain.setTargetAtTime(ducked ? DUCKED_GAIN : 1, this.#context.currentTime, FADE_S);
  }

  /** A browser may hold sound back until the user clicks or types. */
  get blocked() {
    return this.#context.state !== "running";
  }

  unblock() {
    if (this.#context.state !== "closed") this.#context.resume();
  }

  /** A track that plays after those already added. */
  add() {
    this.#tracks.push(new Track());
    return this.#tracks.at(-1);
  }

  push(track, samples) {
    if (samples.length) track.waiting.push(samples);
    this.advance();
  }

  /** Schedules what is ready. Call it several times a second while there are tracks. */
  advance() {
    for (const track of this.#tracks) {
      if (track.waiting.length && !this.blocked) this.#schedule(track);
      if (track.waiting.length || !track.complete) return;
    }
  }

  playedMs(track) {
    const heardFrame = this.#heardFrame();
    while (track.scheduled.length && track.scheduled[0].end <= heardFrame) {
      const { start, end } = track.scheduled.shift();
      track.retiredSamples += end - start;
    }
    const partial = Math.max(0, heardFrame - (track.scheduled[0]?.start ?? Infinity));
    return Math.floor(samplesToMs(track.retiredSamples + partial));
  }

  hasFinished(track) {
    const lastEnd = track.scheduled.at(-1)?.end ?? 0;
    return track.complete && !track.waiting.length && lastEnd <= this.#heardFrame();
  }

  /** Silences a track at once and forgets it. */
  remove(track) {
    for (const { source } of track.scheduled) source.stop();
    this.#tracks = this.#tracks.filter((other) => other !== track);
    this.#endFrame = Math.max(0, ...this.#tracks.map(({ scheduled }) => scheduled.at(-1)?.end ?? 0));
    if (!track.ranDry) this.#cushionMs = Math.max(MIN_CUSHION_MS, this.#cushionMs / 2);
  }

  close() {
    this.#context.close();
  }

  #schedule(track) {
    const nowFrame = Math.ceil(this.#context.currentTime * RATE_HZ);
    if (this.#endFrame < nowFrame + TOO_LATE_SAMPLES) {
      if (track.soundsAtMs !== null && !track.ranDry) {
        track.ranDry = true;
        this.#cushionMs = Math.min(MAX_CUSHION_MS, 2 * this.#cushionMs);
      }
      const inHand = track.waiting.reduce((sum, samples) => sum + samples.length, 0);
      if (!track.complete && samplesToMs(inHand) < this.#cushionMs) return;
      this.#endFrame = nowFrame + LEAD_SAMPLES;
    }
    track.soundsAtMs ??= performance.now() + samplesToMs(this.#endFrame - this.#heardFrame());
    while (track.waiting.length && this.#endFrame < nowFrame + HORIZON_SAMPLES) {
      const samples = track.waiting.shift();
      const buffer = new AudioBuffer({ length: samples.length, sampleRate: RATE_HZ });
      buffer.copyToChannel(samples, 0);
      const source = new AudioBufferSourceNode(this.#context, { buffer });
      const start = this.#endFrame;
      this.#endFrame += samples.length;
      source.connect(this.#volume);
      source.start(start / RATE_HZ);
      track.scheduled.push({ source, start, end: this.#endFrame });
    }
  }

  // The frame now leaving the loudspeaker, which a wireless headset puts well behind `currentTime`.
  #heardFrame() {
    const { currentTime, baseLatency = 0, outputLatency = 0 } = this.#context;
    return Math.max(0, currentTime - baseLatency - outputLatency) * RATE_HZ;
  }
}
