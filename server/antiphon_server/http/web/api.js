// The server's HTTP routes. Every URL is relative, so that a proxy may add a prefix.

import { Problem, serverProblem, unreachable } from "./problems.js";

const DEADLINE_MS = 20_000;
const SHUT_OUT = ["key_needed", "host_not_allowed"];

export class Api {
  key = "";

  async engine() {
    const { data: models } = (await this.#request("GET", "v1/models")).body;
    return {
      models,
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

  /** A socket's credential is a subprotocol, which cannot hold every key, but can hold a secret. */
  async socketAddress() {
    const url = new URL("v1/realtime?extensions=1", document.baseURI);
    url.protocol = url.protocol.replace("http", "ws");
    const protocols = ["realtime"];
    if (this.key) {
      const { body: secret } = await this.#request("POST", "v1/realtime/client_secrets");
      protocols.push(`openai-insecure-api-key.${secret.value}`);
    }
    return { url: url.href, protocols, refusal: () => this.#refusal() };
  }

  async placeCall(offer) {
    const { body, headers } = await this.#request("POST", "v1/realtime/calls?extensions=1", { sdp: offer });
    return { id: headers.get("Location").split("/").at(-1), answer: body };
  }

  /** The request outlives the tab. If it fails, the server ends the call by its own deadline. */
  hangUp(id) {
    this.#request("POST", `v1/realtime/calls/${id}/hangup`, { keepalive: true }).catch(() => {});
  }

  // A browser does not say why a socket was refused, so the reason is asked for over HTTP.
  async #refusal() {
    const problem = await this.#request("GET", "v1/models").catch((error) => error);
    return SHUT_OUT.includes(problem.code) ? problem : null;
  }

  async #request(method, path, { sdp, keepalive } = {}) {
    // A header is bytes, and the server compares the key's UTF-8.
    const key = String.fromCharCode(...new TextEncoder().encode(this.key));
    const headers = { ...(key && { Authorization: `Bearer ${key}` }), ...(sdp && { "Content-Type": "application/sdp" }) };
    let response, body;
    try {
      response = await fetch(path, { method, headers, body: sdp, keepalive, signal: AbortSignal.timeout(DEADLINE_MS) });
      body = await (sdp && response.ok ? response.text() : response.json());
    } catch {
      throw unreachable();
    }
    if (response.ok) return { body, headers: response.headers };
    if (response.status === 401) {
      const title = key ? "That key was not accepted" : "This server needs a key";
      throw new Problem(title, "Enter the key that it was given with --api-key.", "key_needed");
    }
    throw body?.error ? serverProblem(body.error) : unreachable();
  }
}
