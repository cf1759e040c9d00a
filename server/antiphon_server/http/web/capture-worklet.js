// Runs on the audio thread. Brings the microphone to the socket's rate and posts it in chunks.
// The rate changes here because some browsers connect a microphone only at the device's own.

class Capture extends AudioWorkletProcessor {
  constructor({ processorOptions: { rateHz, chunkSamples } }) {
    super();
    this.step = sampleRate / rateHz;
    this.chunk = new Float32Array(chunkSamples);
    this.filled = 0;
    this.sum = 0;
    this.covered = 0;
  }

  // Each output sample is the mean of the `step` input samples that it covers.
  process([[input = []]]) {
    for (const sample of input) {
      let left = 1;
      while (this.covered + left >= this.step) {
        const share = this.step - this.covered;
        this.put((this.sum + sample * share) / this.step);
        left -= share;
        this.sum = this.covered = 0;
      }
      this.sum += sample * left;
      this.covered += left;
    }
    return true;
  }

  put(sample) {
    this.chunk[this.filled++] = sample;
    if (this.filled === this.chunk.length) {
      this.port.postMessage(this.chunk);
      this.filled = 0;
    }
  }
}

registerProcessor("capture", Capture);
