// The camera, as one JPEG a second.

import { deviceProblem, insecureOrigin } from "./problems.js";

const FRAME_INTERVAL_MS = 1000;
const LONGEST_SIDE_PX = 640;
const JPEG_QUALITY = 0.7;

export class Camera {
  #video;
  #canvas = document.createElement("canvas");
  #track = null;
  #lastFrameAtMs = -Infinity;

  constructor(video) {
    this.#video = video;
  }

  get isOn() {
    return this.#track !== null;
  }

  /** `onLost()` is called if the device goes away. */
  async open(onLost) {
    if (!isSecureContext) throw insecureOrigin();
    try {
      const stream = await navigator.mediaDevices.getUserMedia({ video: { width: LONGEST_SIDE_PX } });
      this.close();
      [this.#track] = stream.getVideoTracks();
      this.#track.onended = onLost;
      Object.assign(this.#video, { srcObject: stream, autoplay: true, hidden: false });
    } catch (error) {
      throw deviceProblem("camera", error);
    }
  }

  /** The picture in base64 if one is due, else null. */
  takeFrame() {
    const { videoWidth, videoHeight } = this.#video;
    const due = performance.now() - this.#lastFrameAtMs >= FRAME_INTERVAL_MS;
    if (!this.isOn || !videoWidth || !due) return null;
    this.#lastFrameAtMs = performance.now();
    const scale = Math.min(1, LONGEST_SIDE_PX / Math.max(videoWidth, videoHeight));
    const canvas = Object.assign(this.#canvas, { width: videoWidth * scale, height: videoHeight * scale });
    canvas.getContext("2d").drawImage(this.#video, 0, 0, canvas.width, canvas.height);
    return canvas.toDataURL("image/jpeg", JPEG_QUALITY).split(",")[1];
  }

  close() {
    this.#track?.stop();
    this.#track = null;
    Object.assign(this.#video, { srcObject: null, hidden: true });
  }
}
