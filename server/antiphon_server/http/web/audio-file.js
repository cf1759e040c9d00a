// An audio file, as mono samples at the socket's rate.

import { RATE_HZ } from "./pcm.js";
import { Problem } from "./problems.js";

// The browser decodes a file whole, in memory.
const MAX_MIB = 200;
const MAX_MINUTES = 30;
const METADATA_DEADLINE_MS = 5000;

export async function readAudioFile(file) {
  if (file.size > MAX_MIB << 20 || (await statedDurationS(file)) > MAX_MINUTES * 60) {
    const advice = `The page takes ${MAX_MINUTES} minutes and ${MAX_MIB} MiB at most. Use "antiphon transcribe" for more.`;
    throw new Problem(`${file.name} is too long`, advice);
  }
  let audio;
  try {
    audio = await new OfflineAudioContext(1, 1, RATE_HZ).decodeAudioData(await file.arrayBuffer());
  } catch {
    throw new Problem(`${file.name} is not audio that this browser can read`, "Try WAV, FLAC, MP3 or Ogg.");
  }
  const mono = new Float32Array(audio.length);
  for (let channel = 0; channel < audio.numberOfChannels; channel++) {
    audio.getChannelData(channel).forEach((sample, index) => {
      mono[index] += sample / audio.numberOfChannels;
    });
  }
  return mono;
}

/** 0 when the file does not say. */
async function statedDurationS(file) {
  const url = URL.createObjectURL(file);
  const audio = Object.assign(new Audio(), { preload: "metadata", src: url });
  await new Promise((resolve) => {
    audio.onloadedmetadata = audio.onerror = resolve;
    setTimeout(resolve, METADATA_DEADLINE_MS);
  });
  const { duration } = audio;
  audio.removeAttribute("src");
  audio.load();
  URL.revokeObjectURL(url);
  return Number.isFinite(duration) ? duration : 0;
}
