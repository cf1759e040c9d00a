// An audio file, as mono samples at the socket's rate.

import { element } from "./dom.js";
import { RATE_HZ } from "./pcm.js";
import { Problem } from "./problems.js";

// The browser decodes a file whole, in memory.
const MAX_MIB = 200;
const MAX_MINUTES = 30;
const METADATA_DEADLINE_MS = 5000;
// A miswired microphone's two channels are opposed, and their mean is silence. The server mixes a
// file by the same rule.
const OPPOSED_ENERGY_RATIO = 20;

export async function readAudioFile(file) {
  const { durationS, hasPicture } = await metadataOf(file);
  if (file.size > MAX_MIB << 20 || durationS > MAX_MINUTES * 60) {
    const advice = `The page takes ${MAX_MINUTES} minutes and ${MAX_MIB} MiB at most. Use "antiphon transcribe" for more.`;
    throw new Problem(`${file.name} is too long`, advice);
  }
  let channels;
  try {
    channels = await decodeChannels(await file.arrayBuffer());
  } catch {
    if (hasPicture) throw new Problem(`${file.name} is a video with no sound`, "It has no audio track that this browser can read.");
    throw new Problem(`${file.name} is not audio that this browser can read`, "Try WAV, FLAC, MP3 or Ogg.");
  }
  return toMono(channels);
}

/** Each channel of a file's bytes, at the socket's rate. */
export async function decodeChannels(bytes) {
  const audio = await new OfflineAudioContext(1, 1, RATE_HZ).decodeAudioData(bytes);
  return Array.from({ length: audio.numberOfChannels }, (_, index) => audio.getChannelData(index));
}

function toMono(channels) {
  const opposed = channels.length === 2 && areOpposed(...channels);
  const mono = new Float32Array(channels[0].length);
  channels.forEach((samples, channel) => {
    const gain = (opposed && channel ? -1 : 1) / channels.length;
    samples.forEach((sample, index) => (mono[index] += gain * sample));
  });
  return mono;
}

function areOpposed(left, right) {
  const energy = (sign) => left.reduce((sum, sample, index) => sum + (sample + sign * right[index]) ** 2, 0);
  return energy(-1) > OPPOSED_ENERGY_RATIO * energy(1);
}

/** `durationS` is 0 when the file does not say. */
async function metadataOf(file) {
  const url = URL.createObjectURL(file);
  const media = element("video", { preload: "metadata", src: url });
  await new Promise((resolve) => {
    media.onloadedmetadata = media.onerror = resolve;
    setTimeout(resolve, METADATA_DEADLINE_MS);
  });
  const { duration, videoWidth } = media;
  media.removeAttribute("src");
  media.load();
  URL.revokeObjectURL(url);
  return { durationS: Number.isFinite(duration) ? duration : 0, hasPicture: videoWidth > 0 };
}
