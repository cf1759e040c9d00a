// A session's WebRTC connection, in the place of a `Link`. Sound travels on tracks, and events on a
// data channel. It outlasts a short loss of the network, and cannot be resumed after a long one.

import { DUCKED_GAIN } from "./player.js";
import { endedByServer, Problem } from "./problems.js";

// The server gives up on a caller after the same time.
const CONNECT_DEADLINE_MS = 15_000;
const LOOPBACK = /^(127\.|::1$)/;

export class Call {
  /** "connecting", "open", "resuming" or "closed". */
  state = "connecting";
  /** When sound last came, on the clock of `performance.now()`. Known once the call has dropped or closed. */
  lastSoundAtMs = null;
  /** Sound that is sent during a drop is lost. */
  resends = false;
  #api;
  #secret;
  #listener;
  #connection = new RTCPeerConnection();
  #audio = this.#connection.addTransceiver("audio");
  #channel = this.#connection.createDataChannel("oai-events");
  #loudspeaker = new Audio();
  #id = null;
  #unsent = [];
  #heartbeats = [];
  #deadline;

  /** `secret`, if given, opens the call in place of the key. `listener` is as for a `Link`. */
  constructor(api, secret, listener) {
    this.#api = api;
    this.#secret = secret;
    this.#listener = listener;
    this.#channel.onmessage = ({ data }) => this.#receive(JSON.parse(data));
    this.#channel.onclose = () => this.close(endedByServer());
    this.#connection.onconnectionstatechange = () => this.#onConnectionState();
    this.#loudspeaker.srcObject = new MediaStream([this.#audio.receiver.track]);
    this.#loudspeaker.onplay = listener.onState;
    this.unblock();
    this.#dial().catch((problem) => this.close(problem));
  }

  /** A browser may hold sound back until the user clicks or types. */
  get blocked() {
    return this.#loudspeaker.paused;
  }

  unblock() {
    if (this.state !== "closed") this.#loudspeaker.play().catch(this.#listener.onState);
  }

  /** Packets flow both ways or neither, so the last that came stands for the last that was taken. */
  get deliveredUpToMs() {
    return this.lastSoundAtMs;
  }

  duck(ducked) {
    this.#loudspeaker.volume = ducked ? DUCKED_GAIN : 1;
  }

  silence() {
    this.#loudspeaker.muted = true;
  }

  transmit(track) {
    this.#audio.sender.replaceTrack(track).catch((error) => this.close(error));
  }

  send(type, fields = {}) {
    const message = JSON.stringify({ type, ...fields });
    if (this.state === "connecting") this.#unsent.push(message);
    else this.#write(message);
  }

  /** Resolves when the server has taken every event sent so far, or the call has closed. */
  sync() {
    if (this.state === "closed") return Promise.resolve();
    this.send("session.heartbeat");
    return new Promise((resolve) => this.#heartbeats.push(resolve));
  }

  close(problem) {
    if (this.state === "closed") return;
    // Closing tells the server only if packets flow, and only if the tab lives to send one.
    if (this.#id && problem?.code !== "call_ended") this.#api.hangUp(this.#id);
    if (this.state !== "resuming") this.#noteLastSound();
    this.state = "closed";
    clearTimeout(this.#deadline);
    this.#channel.onmessage = this.#loudspeaker.srcObject = null;
    this.#connection.close();
    for (const resolve of this.#heartbeats.splice(0)) resolve();
    this.#listener.onClosed(problem);
  }

  // The server learns our address from our packets, so the offer waits for no candidates.
  async #dial() {
    await this.#connection.setLocalDescription();
    const { id, answer } = await this.#api.placeCall(this.#connection.localDescription.sdp, this.#secret);
    if (this.state === "closed") return this.#api.hangUp(id);
    this.#id = id;
    this.#deadline = setTimeout(() => this.close(noPath(answer)), CONNECT_DEADLINE_MS);
    await this.#connection.setRemoteDescription({ type: "answer", sdp: answer });
  }

  #write(message) {
    if (this.#channel.readyState !== "open") return;
    if (new Blob([message]).size <= this.#connection.sctp.maxMessageSize) this.#channel.send(message);
    else this.close(new Problem("The instructions are too long for WebRTC", "Shorten them, or turn WebRTC off."));
  }

  #receive(event) {
    if (event.type === "session.heartbeat_ack") {
      this.#heartbeats.shift()();
    } else if (event.type === "session.created") {
      clearTimeout(this.#deadline);
      this.#enter("open");
      for (const message of this.#unsent.splice(0)) this.#write(message);
    } else {
      this.#listener.onEvent(event);
    }
  }

  #onConnectionState() {
    const { connectionState } = this.#connection;
    if (connectionState === "failed") {
      const lost = new Problem("The call was lost", "Check the server and the network. Then press Start.", "call_lost");
      this.close(this.state === "connecting" ? noPath(this.#connection.remoteDescription.sdp) : lost);
    } else if (connectionState === "disconnected" && this.state === "open") {
      this.#noteLastSound();
      this.#enter("resuming");
    } else if (connectionState === "connected" && this.state === "resuming") {
      this.#enter("open");
    }
  }

  #enter(state) {
    this.state = state;
    this.#listener.onState();
  }

  // The browser remembers the last packet for 10 s only.
  #noteLastSound() {
    const [source] = this.#audio.receiver.getSynchronizationSources();
    this.lastSoundAtMs = source ? source.timestamp - performance.timeOrigin : performance.now();
  }
}

function noPath(answer) {
  const [, address] = answer.match(/^a=candidate:.* (\S+) \d+ typ /m);
  const advice = LOOPBACK.test(address)
    ? `The server named ${address}, which no other machine can reach, nor can Firefox. Start it with ` +
      "--host 0.0.0.0, and with --webrtc-address (ANTIPHON_WEBRTC_ADDRESS) set to its machine's address."
    : `WebRTC needs UDP to reach the server at ${address}: see --webrtc-address and --webrtc-ports.`;
  return new Problem("The call could not connect", `${advice} Or turn WebRTC off.`);
}
