// The settings panel. Its values are remembered in this browser.

import { byId, element } from "./dom.js";

const STORAGE_KEY = "antiphon.settings";
const TYPING_PAUSE_MS = 1000;
const FIELDS = { instructions: "instructions", voice: "voice", pushToTalk: "push-to-talk", transcribeOnly: "transcribe-only" };
const ROLES = { listening: "Listens", language: "Thinks", voice: "Speaks", duplex: "Duplex" };

export class Settings {
  #values = { instructions: "", voice: "", pushToTalk: false, transcribeOnly: false, ...stored() };
  #engineReplies = true;

  constructor(onChange) {
    for (const [name, id] of Object.entries(FIELDS)) {
      const input = byId(id);
      const property = input.type === "checkbox" ? "checked" : "value";
      input[property] = this.#values[name];
      this.#values[name] = input[property];
      let typing;
      const apply = () => {
        clearTimeout(typing);
        this.#values[name] = input[property];
        store(this.#values);
        this.#disableUnused();
        onChange();
      };
      input.addEventListener("change", apply);
      // The user may start to speak without leaving the field.
      input.addEventListener("input", () => {
        clearTimeout(typing);
        typing = setTimeout(apply, TYPING_PAUSE_MS);
      });
    }
    this.#disableUnused();
    byId("show-settings").addEventListener("click", ({ currentTarget }) => {
      const open = document.body.classList.toggle("settings-open");
      currentTarget.setAttribute("aria-expanded", open);
    });
  }

  get values() {
    const { voice, transcribeOnly } = this.#values;
    return { ...this.#values, voice: voice.trim(), transcribeOnly: transcribeOnly || !this.#engineReplies };
  }

  showEngine({ models, replies }) {
    this.#engineReplies = replies;
    Object.assign(byId("transcribe-only"), { checked: this.values.transcribeOnly, disabled: !replies });
    this.#disableUnused();
    const rows = models.flatMap(({ role, id }) => [element("dt", {}, ROLES[role] ?? role), element("dd", {}, id)]);
    byId("models").replaceChildren(...rows);
    byId("engine").hidden = false;
  }

  #disableUnused() {
    byId("instructions").disabled = byId("voice").disabled = this.values.transcribeOnly;
  }
}

function stored() {
  try {
    return JSON.parse(localStorage.getItem(STORAGE_KEY));
  } catch {
    return null;
  }
}

function store(values) {
  try {
    localStorage.setItem(STORAGE_KEY, JSON.stringify(values));
  } catch {
    // Storage is forbidden or full, so the settings last as long as the page.
  }
}
