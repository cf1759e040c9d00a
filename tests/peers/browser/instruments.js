// Runs before the page's own scripts. Lets a test speak at a moment of its choice, and records
// what reaches the loudspeaker.

const RECORDER = `registerProcessor("recorder", class extends AudioWorkletProcessor {
  process([[input = new Float32Array(128)]]) {
    this.port.postMessage(input);
    return true;
  }
})`;

window.instruments = {
  tracks: [],
  recording: [],
  onRecorded() {},

  // The device's sound is replaced inside the audio graph, where a busy machine loses no sample.
  replaceMicrophone() {
    const opened = Promise.withResolvers();
    this.microphone = opened.promise;
    AudioContext.prototype.createMediaStreamSource = function () {
      const node = new GainNode(this);
      const hum = new ConstantSourceNode(this, { offset: 1e-6 });
      hum.connect(node);
      hum.start();
      opened.resolve(node);
      instruments.microphone = node;
      return node;
    };
  },

  // A call sends the device's own track, so here the whole device is replaced.
  watchCalls() {
    const getUserMedia = navigator.mediaDevices.getUserMedia;
    navigator.mediaDevices.getUserMedia = async (constraints) => {
      if (!constraints.audio) return getUserMedia(constraints);
      const context = new AudioContext({ latencyHint: "playback" });
      const device = context.createMediaStreamDestination();
      const node = (this.microphone = new GainNode(context));
      const hum = new ConstantSourceNode(context, { offset: 1e-6 });
      hum.connect(node).connect(device);
      hum.start();
      this.tracks.push(...device.stream.getTracks());
      return device.stream;
    };
    const { createDataChannel } = RTCPeerConnection.prototype;
    RTCPeerConnection.prototype.createDataChannel = function (label) {
      instruments.connection = this;
      const channel = createDataChannel.call(this, label);
      channel.addEventListener("message", ({ data }) => channelReceived(data));
      return channel;
    };
    const { play } = HTMLAudioElement.prototype;
    HTMLAudioElement.prototype.play = function () {
      instruments.loudspeaker = this;
      return play.call(this);
    };
  },

  // The page has no tools of its own, so one is put into its socket's traffic.
  offerTool(tool, output) {
    const { send } = WebSocket.prototype;
    WebSocket.prototype.send = function (message) {
      const event = JSON.parse(message);
      if (event.type !== "session.update") return send.call(this, message);
      send.call(this, JSON.stringify({ ...event, session: { ...event.session, tools: [tool] } }));
      this.addEventListener("message", answer);
    };
    function answer({ data }) {
      const call = JSON.parse(data).response?.output.find(({ type }) => type === "function_call");
      if (!call) return;
      const item = { type: "function_call_output", call_id: call.call_id, output };
      this.send(JSON.stringify({ type: "conversation.item.create", item }));
      this.send(JSON.stringify({ type: "response.create" }));
    }
  },

  /** Whether a call's sound has come out of an element that can be heard. */
  async callHasSounded() {
    const reports = [...(await this.connection.getStats()).values()];
    const energy = reports.find(({ type }) => type === "inbound-rtp")?.totalAudioEnergy;
    return energy > 0.001 && !this.loudspeaker.paused && !this.loudspeaker.muted;
  },

  async say(base64, sampleRate) {
    const microphone = await this.microphone;
    const pcm = new Int16Array(Uint8Array.from(atob(base64), (char) => char.charCodeAt(0)).buffer);
    const buffer = new AudioBuffer({ length: pcm.length, sampleRate });
    buffer.copyToChannel(Float32Array.from(pcm, (sample) => sample / 32768), 0);
    const source = new AudioBufferSourceNode(microphone.context, { buffer });
    source.connect(microphone);
    source.start();
    await new Promise((resolve) => (source.onended = resolve));
  },

  recordLoudspeaker() {
    // A record's player is made on the press that starts it, so its sound must wait for the recorder.
    const { decodeAudioData } = OfflineAudioContext.prototype;
    OfflineAudioContext.prototype.decodeAudioData = async function (bytes) {
      await instruments.recorderReady;
      return decodeAudioData.call(this, bytes);
    };
    window.AudioContext = class extends AudioContext {
      #tap;

      constructor(options) {
        super(options);
        this.#tap = new GainNode(this);
        this.#tap.connect(super.destination);
        // The page fixes the rate only of the context that plays.
        if (options?.sampleRate) instruments.recorderReady = this.#record();
      }

      get destination() {
        return this.#tap;
      }

      async #record() {
        await this.audioWorklet.addModule(URL.createObjectURL(new Blob([RECORDER], { type: "text/javascript" })));
        const recorder = new AudioWorkletNode(this, "recorder");
        recorder.port.onmessage = ({ data }) => {
          instruments.recording.push(data);
          instruments.onRecorded();
        };
        this.#tap.connect(recorder).connect(super.destination);
      }
    };
  },

  /** The recording, once this many more samples have been added. */
  async recorded(moreSamples) {
    const blocks = this.recording.length + moreSamples / 128;
    while (this.recording.length < blocks) await new Promise((resolve) => (this.onRecorded = resolve));
    const pcm = Int16Array.from(this.recording.flatMap((block) => [...block]), (sample) => Math.round(sample * 32768));
    return btoa(Array.from(new Uint8Array(pcm.buffer), (byte) => String.fromCharCode(byte)).join(""));
  },
};

if (navigator.mediaDevices) {
  const getUserMedia = navigator.mediaDevices.getUserMedia.bind(navigator.mediaDevices);
  navigator.mediaDevices.getUserMedia = async (constraints) => {
    const stream = await getUserMedia(constraints);
    instruments.tracks.push(...stream.getTracks());
    return stream;
  };
}
