// What the user can ask for. Owns the devices and the current conversation.

import { readAudioFile } from "./audio-file.js";
import { Camera } from "./camera.js";
import { Captions } from "./captions.js";
import { Conversation } from "./conversation.js";
import { byId } from "./dom.js";
import { levelOf, Microphone } from "./microphone.js";
import { Problem } from "./problems.js";
import { Settings } from "./settings.js";
import * as view from "./view.js";

const UNHEALTHY = ["server_starting", "server_shutting_down", "engine_unavailable"];
const PROBE_INTERVAL_MS = 2000;

export class App {
  conversation = null;
  captions = new Captions(byId("log"), () => this.#render());
  #api;
  #camera = new Camera(byId("preview"));
  #microphone = null;
  #settings = new Settings(() => {
    this.conversation?.configure(this.#settings.values);
    this.#render();
  });
  // Aborted by Stop, for the steps that are still waiting on the user or the server.
  #run = new AbortController();
  #starting = false;
  #busyWithFile = false;
  #watchTimer;
  #awaitingKey = null;

  constructor(api) {
    this.#api = api;
  }

  get isLive() {
    return this.#starting || Boolean(this.conversation && !this.conversation.ending);
  }

  get pushToTalk() {
    return this.#settings.values.pushToTalk;
  }

  /** Learns what the engine can do. */
  async probe() {
    try {
      const engine = await this.#api.engine();
      this.#settings.showEngine(engine);
      view.showEngine(engine);
      view.clearProblem("key_needed");
    } catch (problem) {
      if ([...UNHEALTHY, "unreachable"].includes(problem.code)) this.#watchServer(problem.code);
      throw problem;
    }
  }

  /** Goes on with whatever was refused for want of a key. */
  async retryWithKey() {
    await this.probe();
    const retry = this.#awaitingKey;
    this.#awaitingKey = null;
    await retry?.();
  }

  /** Does nothing while the last conversation is finishing. */
  async start() {
    if (this.conversation) return;
    await this.#connect({ withMicrophone: true, retry: () => this.start() });
    if (this.pushToTalk) byId("talk").focus();
  }

  stop() {
    this.#release();
    this.conversation?.end();
    this.#render();
  }

  async sendFile(file) {
    if (this.#busyWithFile || this.#starting) {
      throw new Problem(`${file.name} was not sent`, "The page is still busy. Try again in a moment.");
    }
    const wasLive = this.isLive;
    if (wasLive && this.conversation.isCall) {
      throw new Problem(`${file.name} was not sent`, "A WebRTC call carries only the microphone. Press Stop, and send it again.");
    }
    this.#busyWithFile = true;
    try {
      const samples = await readAudioFile(file);
      view.clearProblem();
      if (this.conversation?.ending) await this.conversation.end();
      if (!wasLive && !this.isLive) await this.#connect({ withMicrophone: false, retry: () => this.sendFile(file) });
      const { conversation } = this;
      if (!conversation || conversation.ending || conversation.isCall) {
        throw new Problem(`${file.name} was not sent`, "Start or Stop was pressed before it was ready.");
      }
      this.#settings.show(false);
      await conversation.sendFile(file.name, samples);
    } finally {
      this.#busyWithFile = false;
    }
  }

  /** A conversation that began with a file has no microphone until it is unmuted. */
  async toggleMute() {
    if (!this.isLive || this.#starting) return;
    this.conversation.hold(false);
    if (this.#microphone) this.#microphone.muted = !this.#microphone.muted;
    else await this.#openMicrophone(this.#run.signal);
    this.#render();
  }

  async toggleCamera() {
    const { signal } = this.#run;
    const turnOff = () => {
      this.#camera.close();
      this.#render();
    };
    if (this.#camera.isOn) return turnOff();
    await this.#camera.open(turnOff);
    view.clearProblem("camera");
    if (signal.aborted) turnOff();
    this.#render();
  }

  async #connect({ withMicrophone, retry }) {
    const { signal } = (this.#run = new AbortController());
    this.#starting = true;
    clearTimeout(this.#watchTimer);
    this.#settings.show(false);
    view.clearProblem();
    this.#render();
    try {
      await this.probe();
      if (withMicrophone && !signal.aborted) await this.#openMicrophone(signal);
      // A track would carry a file no faster than it plays.
      const byCall = withMicrophone && this.#settings.values.webrtc;
      const { agent, variables } = this.#settings.values;
      const secret = await this.#api.secretFor(agent, variables);
      const route = byCall ? { api: this.#api, secret } : { address: this.#api.socketAddress(secret) };
      if (signal.aborted) return;
      this.captions.beginConversation();
      this.conversation = new Conversation(route, this.#settings.values, this.captions, {
        onChange: () => this.#render(),
        onProblem: view.showProblem,
        onClosed: (problem) => {
          this.conversation = null;
          this.stop();
          // After any other ending the server may be well, and the notice must then stay.
          if (problem) this.#watchServer(problem.code, { isAway: UNHEALTHY.includes(problem.code) });
        },
      });
      if (this.#microphone) this.conversation.useMicrophone(this.#microphone);
      this.#starting = false;
    } catch (problem) {
      if (signal.aborted) return;
      if (problem.code === "key_needed") this.#awaitingKey = retry;
      this.#release();
      throw problem;
    } finally {
      this.#render();
    }
  }

  // Once a server that is away has come back, takes down the notice with this `code`. The server
  // may by then have another key or other models.
  #watchServer(code, { isAway = true } = {}) {
    clearTimeout(this.#watchTimer);
    const timer = (this.#watchTimer = setTimeout(async () => {
      const isHealthy = await this.#api.isHealthy();
      if (timer !== this.#watchTimer || this.isLive) return;
      if (!isHealthy) return this.#watchServer(code);
      if (isAway) view.clearProblem(code);
      await this.probe().catch(view.showProblem);
    }, PROBE_INTERVAL_MS));
  }

  async #openMicrophone(signal) {
    const microphone = new Microphone();
    await microphone.open(
      (samples) => {
        view.showLevel(levelOf(samples));
        this.conversation?.hear(samples, () => this.#camera.takeFrame());
      },
      (problem) => {
        this.#closeMicrophone();
        this.conversation?.finishTurn();
        view.showProblem(problem);
        this.#render();
      },
    );
    if (signal.aborted || this.#microphone) return microphone.close();
    this.#microphone = microphone;
    view.clearProblem("microphone");
    this.conversation?.useMicrophone(microphone);
  }

  #closeMicrophone() {
    this.#microphone?.close();
    this.#microphone = null;
    view.showLevel(0);
  }

  #release() {
    this.#run.abort();
    this.#starting = false;
    this.#closeMicrophone();
    this.#camera.close();
  }

  #render() {
    this.#settings.lockAgent(this.#starting || Boolean(this.conversation));
    view.render({
      conversation: this.conversation,
      starting: this.#starting,
      muted: this.#microphone?.muted ?? true,
      pushToTalk: this.pushToTalk,
      cameraOn: this.#camera.isOn,
      hasCaptions: !this.captions.isEmpty,
    });
  }
}
