// The audio format of the socket: 16-bit mono at 24 kHz, in base64.

export const RATE_HZ = 24_000;

export function samplesToMs(samples) {
  return (samples * 1000) / RATE_HZ;
}

export function encode(samples) {
  const view = new DataView(new ArrayBuffer(2 * samples.length));
  samples.forEach((sample, index) => {
    view.setInt16(2 * index, Math.max(-32768, Math.min(32767, Math.round(sample * 32768))), true);
  });
  let binary = "";
  for (const byte of new Uint8Array(view.buffer)) binary += String.fromCharCode(byte);
  return btoa(binary);
}

export function decode(base64) {
  const binary = atob(base64);
  const samples = new Float32Array(binary.length >> 1);
  for (let index = 0; index < samples.length; index++) {
    const bits = binary.charCodeAt(2 * index) | (binary.charCodeAt(2 * index + 1) << 8);
    samples[index] = ((bits << 16) >> 16) / 32768;
  }
  return samples;
}
