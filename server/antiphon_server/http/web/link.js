// A session's socket. After a drop it resumes, and each side gets every event exactly once.

import { endedByServer, Problem, serverProblem, unreachable } from "./problems.js";

const TICK_MS = 1000;
// A dead network closes nothing, so a socket that owes an answer for this long is replaced.
const ANSWER_DEADLINE_MS = 15_000;
const RESUME_DEADLINE_MS = 60_000;
const FIRST_RETRY_MS = 100;
const LAST_RETRY_MS = 2000;
const MAX_UNCONFIRMED_CHARS = 32 << 20;
const CLOSE_NORMAL = 1000;
const CLOSE_RESTARTING = 1012;
// Any code but 1000 and 1001 leaves the session open on the server.
const CLOSE_TO_RESUME = 4000;

export class Link {
  /** "connecting", "open", "resuming" or "closed". */
  state = "connecting";
  /** The server has all that was sent before this time, on the clock of `performance.now()`. */
  deliveredUpToMs = 0;
  /** What is sent during a drop arrives after it. */
  resends = true;
  #address;
  #listener;
  #socket = null;
  #credentials = null;
  #lastSeq = 0;
  // What the server may not have taken. The first of them is message number `#confirmed`.
  #unconfirmed = [];
  #unconfirmedChars = 0;
  #confirmed = 0;
  #heartbeats = [];
  #hasNews = false;
  #waitingSinceMs = 0;
  #droppedAtMs = 0;
  #retryMs = FIRST_RETRY_MS;
  #ticker;
  #retry;

  /** `listener` has `onEvent(event)`, `onState()` and `onClosed(problem or undefined)`. */
  constructor(address, listener) {
    this.#address = address;
    this.#listener = listener;
    this.#ticker = setInterval(() => this.#tick(), TICK_MS);
    this.#dial();
  }

  send(type, fields = {}) {
    if (this.state === "closed") return;
    const message = JSON.stringify({ type, ...fields });
    this.#unconfirmed.push(message);
    this.#unconfirmedChars += message.length;
    this.#hasNews = true;
    if (this.state === "open") this.#socket.send(message);
    if (this.#unconfirmedChars > MAX_UNCONFIRMED_CHARS) {
      this.close(new Problem("The server cannot keep up", "Minutes of audio were waiting. Press Start to try again."));
    }
  }

  /** Resolves when the server has taken everything sent so far, or the link has closed. */
  sync() {
    if (this.state === "closed") return Promise.resolve();
    if (!this.#heartbeats.length && this.state === "open") this.#waitingSinceMs = performance.now();
    return new Promise((resolve) => {
      this.#heartbeats.push({ count: this.#confirmed + this.#unconfirmed.length + 1, sentAtMs: performance.now(), resolve });
      this.send("session.heartbeat");
    });
  }

  close(problem) {
    if (this.state === "closed") return;
    this.state = "closed";
    clearInterval(this.#ticker);
    clearTimeout(this.#retry);
    this.#hangUp(CLOSE_NORMAL);
    for (const { resolve } of this.#heartbeats.splice(0)) resolve();
    this.#listener.onClosed(problem);
  }

  #dial() {
    const { url, protocols } = this.#address;
    const resuming = this.state === "resuming";
    const socket = (this.#socket = new WebSocket(resuming ? `${url}&resume=1` : url, protocols));
    this.#waitingSinceMs = performance.now();
    socket.onmessage = ({ data }) => this.#receive(JSON.parse(data));
    let accepted = false;
    socket.onclose = ({ code, reason }) => {
      this.#lost(code, reason);
      if (resuming && !accepted) this.#closeIfShutOut();
    };
    socket.onopen = () => {
      accepted = true;
      if (!resuming) return;
      const position = { last_received_server_event_seq: this.#lastSeq };
      socket.send(JSON.stringify({ type: "session.resume", ...this.#credentials, ...position }));
    };
  }

  async #closeIfShutOut() {
    const problem = await this.#address.refusal();
    if (problem && this.state === "resuming") this.close(problem);
  }

  #hangUp(code) {
    const socket = this.#socket;
    if (!socket) return;
    this.#socket = socket.onopen = socket.onmessage = socket.onclose = null;
    socket.close(code);
  }

  #receive(event) {
    this.#waitingSinceMs = performance.now();
    this.#lastSeq = event.server_event_seq ?? this.#lastSeq;
    if (event.type === "session.heartbeat_ack") {
      const { count, sentAtMs, resolve } = this.#heartbeats.shift();
      this.deliveredUpToMs = sentAtMs;
      this.#confirm(count);
      resolve();
    } else if (event.type === "session.created" || event.type === "session.resumed") {
      this.#opened(event);
    } else if (event.type === "error" && this.state !== "open") {
      // If the answer to a resume was lost, its token is good again once the server sees that.
      if (event.error.code === "invalid_resume_token") this.#lost(CLOSE_TO_RESUME);
      else this.close(serverProblem(event.error));
    } else {
      this.#hasNews = true;
      this.#listener.onEvent(event);
    }
  }

  #opened({ session, resume_token, client_events_received = 0 }) {
    this.#credentials = { session_id: session.id, resume_token };
    this.#retryMs = FIRST_RETRY_MS;
    this.#confirm(client_events_received);
    for (const message of this.#unconfirmed) this.#socket.send(message);
    this.state = "open";
    this.#listener.onState();
  }

  #confirm(count) {
    for (const message of this.#unconfirmed.splice(0, count - this.#confirmed)) {
      this.#unconfirmedChars -= message.length;
      this.#confirmed += 1;
    }
  }

  #tick() {
    if (this.state !== "open" || this.#heartbeats.length) {
      const overdue = performance.now() - this.#waitingSinceMs > ANSWER_DEADLINE_MS;
      if (this.#socket && overdue) this.#lost(CLOSE_TO_RESUME);
    } else if (this.#hasNews) {
      // Lets both sides forget what they kept for a resume.
      this.send("session.event_ack", { server_event_seq: this.#lastSeq });
      this.sync();
      this.#hasNews = false;
    }
  }

  #lost(code, reason = "") {
    this.#hangUp(CLOSE_TO_RESUME);
    if (this.state === "open") this.#droppedAtMs = performance.now();
    if (code === CLOSE_RESTARTING) {
      this.close(serverProblem({ code: "server_shutting_down" }));
    } else if (code === CLOSE_NORMAL) {
      this.close(endedByServer(reason));
    } else if (!this.#credentials || performance.now() - this.#droppedAtMs > RESUME_DEADLINE_MS) {
      this.close(unreachable());
    } else {
      this.state = "resuming";
      this.#retry = setTimeout(() => this.#dial(), this.#retryMs);
      this.#retryMs = Math.min(2 * this.#retryMs, LAST_RETRY_MS);
      this.#listener.onState();
    }
  }
}
