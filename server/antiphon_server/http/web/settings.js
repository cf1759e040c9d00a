// The settings panel. Its values are remembered in this browser.

import { byId, element } from "./dom.js";

const STORAGE_KEY = "antiphon.settings";
// What was changed in this tab comes last, so that no other tab can take it away.
const STORES = ["localStorage", "sessionStorage"];
const TYPING_PAUSE_MS = 1000;
const DEFAULTS = { agent: "", instructions: "", voice: "", pushToTalk: false, transcribeOnly: false, webrtc: false };
const ROLES = { listening: "Listens", language: "Thinks", voice: "Speaks", duplex: "Duplex" };

export class Settings {
  #values = Object.assign({}, DEFAULTS, ...STORES.map(stored));
  #engineReplies = true;
  #agents = [];
  #voiceInput = byId("voice");
  #voiceList = element("select", { id: "voice", name: "voice" });

  constructor(onChange) {
    for (const input of byId("settings").querySelectorAll("input, textarea")) {
      input[propertyOf(input)] = this.#values[input.name];
      this.#values[input.name] = input[propertyOf(input)];
    }
    let typing;
    const apply = () => {
      clearTimeout(typing);
      this.#disableUnused();
      onChange();
    };
    byId("settings").addEventListener("change", apply);
    byId("agent").addEventListener("change", () => this.#showAgent());
    byId("settings").addEventListener("input", ({ target }) => {
      // A variable's value may be someone's details, so it is not stored.
      if (byId("variables").contains(target)) return;
      this.#values[target.name] = target[propertyOf(target)];
      for (const name of STORES) store(name, { [target.name]: this.#values[target.name] });
      // The user may start to speak without leaving the field.
      clearTimeout(typing);
      typing = setTimeout(apply, TYPING_PAUSE_MS);
    });
    this.#voiceList.setAttribute("aria-describedby", "voice-help");
    this.#disableUnused();
    byId("show-settings").addEventListener("click", () => this.show(!document.body.classList.contains("settings-open")));
  }

  get values() {
    const { voice, transcribeOnly } = this.#values;
    const filled = [...byId("variables").querySelectorAll("input")].filter(({ value }) => value);
    return {
      ...this.#values,
      agent: this.#agent?.id,
      variables: Object.fromEntries(filled.map(({ name, value }) => [name, value])),
      voice: voice.trim(),
      transcribeOnly: (transcribeOnly && !this.#agent) || !this.#engineReplies,
    };
  }

  get #agent() {
    return this.#agents.find(({ id }) => id === this.#values.agent);
  }

  /** A conversation keeps the agent that it began with. */
  lockAgent(locked) {
    byId("agent-field").disabled = locked;
  }

  /** Opens or closes the panel on a narrow screen. A wide one always shows it. */
  show(open) {
    document.body.classList.toggle("settings-open", open);
    byId("show-settings").setAttribute("aria-expanded", open);
  }

  showEngine({ models, replies, voices, agents }) {
    this.#engineReplies = replies;
    this.#showAgents(agents);
    this.#showVoices(voices);
    this.#disableUnused();
    const rows = models.flatMap(({ role, id }) => [element("dt", {}, ROLES[role] ?? role), element("dd", {}, id)]);
    byId("models").replaceChildren(...rows);
    byId("engine").hidden = false;
  }

  #showAgents(agents) {
    this.#agents = agents;
    byId("agent").replaceChildren(new Option("None", ""), ...agents.map(({ id }) => new Option(id, id)));
    byId("agent").value = this.#agent?.id ?? "";
    byId("agent-field").hidden = !agents.length;
    this.#showAgent();
  }

  #showAgent() {
    const { variables = {}, description = "" } = this.#agent ?? { description: "An agent has its own instructions, voice and tools." };
    const typed = new Map(Object.entries(this.values.variables));
    const fields = Object.entries(variables).map(([name, { required }]) => {
      const input = element("input", { name, required, value: typed.get(name) ?? "", placeholder: required ? "Required" : "Default" });
      return element("label", {}, name, input);
    });
    byId("variables").replaceChildren(...fields);
    byId("agent-help").textContent = description;
  }

  // Where the server cannot list its voices, a name is typed.
  #showVoices(voices) {
    const { voice } = this.#values;
    const options = voices.map(({ name, language }) => new Option(`${name} (${language})`, name, false, name === voice));
    this.#voiceList.replaceChildren(new Option("Automatic", ""), ...options);
    this.#voiceInput.value = voice;
    const field = voices.length ? this.#voiceList : this.#voiceInput;
    if (!field.isConnected) byId("voice").replaceWith(field);
    byId("voice-help").textContent = voices.length
      ? "Automatic follows the reply's language."
      : "A speaker that the voice model knows.";
  }

  #disableUnused() {
    const { agent, transcribeOnly } = this.values;
    byId("instructions").disabled = byId("voice").disabled = transcribeOnly || Boolean(agent);
    Object.assign(byId("transcribe-only"), { checked: transcribeOnly, disabled: Boolean(agent) || !this.#engineReplies });
  }
}

function propertyOf(input) {
  return input.type === "checkbox" ? "checked" : "value";
}

function stored(name) {
  try {
    return JSON.parse(window[name].getItem(STORAGE_KEY));
  } catch {
    return null;
  }
}

function store(name, change) {
  try {
    window[name].setItem(STORAGE_KEY, JSON.stringify({ ...stored(name), ...change }));
  } catch {
    // Storage is forbidden or full, so the settings last as long as the page.
  }
}
