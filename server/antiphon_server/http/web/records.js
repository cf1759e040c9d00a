// The Calls view. The address says what it shows: #calls is the list, and #calls/ID one call too.

import { byId, save } from "./dom.js";
import { RecordList } from "./record-list.js";
import { RecordView } from "./record-view.js";
import { clearProblem, on } from "./view.js";

const ADDRESS = /^#calls(?:\/(.+))?$/;

export class Records {
  #api;
  #list;
  #view;
  #loading = new AbortController();
  #id = null;

  constructor(api) {
    this.#api = api;
    this.#list = new RecordList(api);
    this.#view = new RecordView(api);
    on(window, "hashchange", () => this.#navigate());
    on(byId("refresh"), "click", () => this.reload());
    on(byId("export"), "click", () => this.#export());
    on(byId("delete"), "click", () => this.#delete());
  }

  get isShown() {
    return ADDRESS.test(location.hash);
  }

  async reload() {
    this.#arrange();
    if (this.isShown) await Promise.all([this.#list.reload(), this.#open()]);
  }

  async #navigate() {
    const [wasShown, lastId] = [!byId("records").hidden, this.#id];
    if (byId("key-form").hidden) clearProblem();
    if (!wasShown) return this.reload();
    this.#arrange();
    await this.#open();
    if (this.#id) byId("record-title").focus();
    else if (this.isShown) this.#list.focus(lastId);
  }

  #arrange() {
    this.#id = ADDRESS.exec(location.hash)?.[1] ?? null;
    document.body.dataset.view = this.isShown ? (this.#id ? "record" : "records") : "talk";
    byId("records").hidden = !this.isShown;
    byId("to-calls").ariaCurrent = this.isShown ? "page" : null;
    byId("to-talk").ariaCurrent = this.isShown ? null : "page";
    this.#list.select(this.#id);
  }

  async #open() {
    this.#loading.abort();
    const { signal } = (this.#loading = new AbortController());
    this.#view.close();
    if (this.#id) await this.#view.show(await this.#api.record(this.#id, signal), signal);
  }

  async #export() {
    const [id, button] = [this.#id, byId("export")];
    if (button.ariaDisabled === "true") return;
    button.ariaDisabled = "true";
    try {
      save(`${id}.zip`, await this.#api.scenario(id));
    } finally {
      button.ariaDisabled = "false";
    }
  }

  async #delete() {
    const id = this.#id;
    if (!confirm("Delete this call, with its audio and transcript? This cannot be undone.")) return;
    await this.#api.deleteRecord(id);
    this.#list.remove(id);
    if (id === this.#id) location.replace("#calls");
  }
}
