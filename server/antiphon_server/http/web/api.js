// The server's HTTP routes. Every URL is relative, so that a proxy may add a prefix.

import { Problem, serverProblem, unreachable } from "./problems.js";

const DEADLINE_MS = 20_000;
// A long call's scenario holds all of its caller's audio.
const EXPORT_DEADLINE_MS = 600_000;
const SHUT_OUT = ["key_needed", "host_not_allowed"];

export class Api {
  key = "";

  async engine() {
    const { data } = await this.#get("v1/models");
    const models = data.filter(({ role }) => role !== "agent");
    return {
      models,
      agents: data.filter(({ role }) => role === "agent"),
      simulated: models[0].simulated,
      takesImages: Boolean(models[0].takes_images),
      replies: models.some(({ role }) => role === "language" || role === "duplex"),
      voices: models.flatMap(({ voices = [] }) => voices),
    };
  }

  /** Whether the server would take a conversation, if it had room. */
  async isHealthy() {
    const response = await fetch("health", { signal: AbortSignal.timeout(DEADLINE_MS) }).catch(() => null);
    return Boolean(response?.ok);
  }

  /**
   * A client secret, or undefined where none is needed. A socket's credential is a subprotocol, which
   * cannot hold every key. And a secret keeps an agent's variables out of the address.
   */
  async secretFor(agent, variables) {
    if (!this.key && !agent) return undefined;
    const session = agent && { type: "realtime", model: agent, prompt: { id: agent, variables } };
    const options = { type: "application/json", body: JSON.stringify({ session }) };
    return (await this.#request("POST", "v1/realtime/client_secrets", options)).body.value;
  }

  socketAddress(secret) {
    const url = new URL("v1/realtime?extensions=1", document.baseURI);
    url.protocol = url.protocol.replace("http", "ws");
    const protocols = ["realtime", ...(secret ? [`openai-insecure-api-key.${secret}`] : [])];
    return { url: url.href, protocols, refusal: () => this.#refusal() };
  }

  async placeCall(offer, secret) {
    const options = { type: "application/sdp", body: offer, credential: secret, read: "text" };
    const { body, headers } = await this.#request("POST", "v1/realtime/calls?extensions=1", options);
    return { id: headers.get("Location").split("/").at(-1), answer: body };
  }

  /** The request outlives the tab. If it fails, the server ends the call by its own deadline. */
  hangUp(id) {
    this.#request("POST", `v1/realtime/calls/${id}/hangup`, { keepalive: true }).catch(() => {});
  }

  records(query, signal) {
    return this.#get(`v1/calls?${new URLSearchParams(query)}`, { signal });
  }

  record(id, signal) {
    return this.#get(recordPath(id), { signal });
  }

  recordPeaks(id, query, signal) {
    return this.#get(`${recordPath(id)}/peaks?${new URLSearchParams(query)}`, { signal });
  }

  recordAudio(id, fromMs, toMs, signal) {
    return this.#get(`${recordPath(id)}/audio?from_ms=${fromMs}&to_ms=${toMs}`, { signal, read: "arrayBuffer" });
  }

  modelInput(id, responseId, signal) {
    return this.#get(`${recordPath(id)}/model_input/${encodeURIComponent(responseId)}`, { signal });
  }

  scenario(id) {
    return this.#get(`${recordPath(id)}/scenario`, { read: "blob", deadlineMs: EXPORT_DEADLINE_MS });
  }

  async deleteRecord(id) {
    await this.#request("DELETE", recordPath(id));
  }

  // A browser does not say why a socket was refused, so the reason is asked for over HTTP.
  async #refusal() {
    const problem = await this.#get("v1/models").catch((error) => error);
    return SHUT_OUT.includes(problem.code) ? problem : null;
  }

  async #get(path, options) {
    return (await this.#request("GET", path, options)).body;
  }

  /** `read` names the method of the response that gives its body. */
  async #request(method, path, { type, body, credential = this.key, read = "json", signal, keepalive, deadlineMs = DEADLINE_MS } = {}) {
    // A header is bytes, and the server compares the key's UTF-8.
    const bearer = String.fromCharCode(...new TextEncoder().encode(credential));
    const headers = { ...(bearer && { Authorization: `Bearer ${bearer}` }), ...(type && { "Content-Type": type }) };
    const deadline = AbortSignal.timeout(deadlineMs);
    const stop = signal ? AbortSignal.any([deadline, signal]) : deadline;
    let response, answer;
    try {
      response = await fetch(path, { method, headers, body, keepalive, signal: stop });
      answer = await response[response.ok ? read : "json"]();
    } catch {
      throw signal?.aborted ? signal.reason : unreachable();
    }
    if (response.ok) return { body: answer, headers: response.headers };
    if (response.status === 401) {
      const title = bearer ? "That key was not accepted" : "This server needs a key";
      throw new Problem(title, "Enter the key that it was given with --api-key.", "key_needed");
    }
    throw answer?.error ? serverProblem(answer.error) : unreachable();
  }
}

function recordPath(id) {
  return `v1/calls/${encodeURIComponent(id)}`;
}
