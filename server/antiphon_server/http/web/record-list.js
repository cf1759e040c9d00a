// The list of recorded calls. The server applies its filters, a page at a time.

import { byId, element } from "./dom.js";
import { clock, counted, dayAndTime, inSeconds } from "./format.js";
import { clearProblem, on } from "./view.js";

const PAGE_ROWS = 30;
const TYPING_PAUSE_MS = 250;

export class RecordList {
  #api;
  #loading = new AbortController();
  #links = new Map();
  #selectedId = null;
  #query = {};
  #next = null;

  constructor(api) {
    this.#api = api;
    on(byId("filters"), "input", () => this.reload(TYPING_PAUSE_MS));
    on(byId("filters"), "submit", (event) => {
      event.preventDefault();
      return this.reload();
    });
    on(byId("more"), "click", async () => {
      const rows = this.#links.size;
      await this.#load();
      this.focus([...this.#links.keys()][rows]);
    });
  }

  reload(delayMs = 0) {
    byId("between").hidden = byId("filters").elements.period.value !== "between";
    this.#query = queryOf(new FormData(byId("filters")));
    this.#next = null;
    byId("more").hidden = true;
    return this.#load(delayMs);
  }

  select(id) {
    this.#selectedId = id;
    for (const [each, link] of this.#links) link.ariaCurrent = each === id ? "true" : null;
  }

  /** The call's row, or else the search field. */
  focus(id) {
    (this.#links.get(id) ?? byId("search")).focus();
  }

  remove(id) {
    this.#links.get(id)?.parentNode.remove();
    this.#links.delete(id);
    this.#describe();
  }

  async #load(delayMs = 0) {
    this.#loading.abort();
    const { signal } = (this.#loading = new AbortController());
    byId("record-list").ariaBusy = "true";
    try {
      await new Promise((resolve) => setTimeout(resolve, delayMs));
      let rows = 0;
      // A search through many calls answers in short or empty pages.
      do {
        const query = { ...this.#query, limit: PAGE_ROWS, ...(this.#next && { after: this.#next }) };
        const page = await this.#api.records(query, signal);
        if (!this.#next) this.#clear();
        this.#next = page.has_more ? page.next : null;
        page.data.forEach((summary) => this.#add(summary));
        rows += page.data.length;
        byId("record-count").textContent = "Searching…";
      } while (this.#next && rows < PAGE_ROWS);
      clearProblem("unreachable");
      this.#describe();
    } catch (problem) {
      if (signal.aborted) return;
      if (!this.#next) this.#clear();
      byId("record-count").textContent = "";
      throw problem;
    } finally {
      if (!signal.aborted) byId("record-list").ariaBusy = "false";
    }
  }

  #clear() {
    this.#links.clear();
    byId("record-list").replaceChildren();
  }

  #add(summary) {
    const link = linkTo(summary);
    link.ariaCurrent = summary.id === this.#selectedId ? "true" : null;
    this.#links.set(summary.id, link);
    byId("record-list").append(element("li", {}, link));
  }

  #describe() {
    const none = Object.keys(this.#query).length ? "No call matches these filters." : "No call has been recorded yet.";
    const some = `${this.#next ? "The newest " : ""}${counted(this.#links.size, "call")}`;
    byId("record-count").textContent = this.#links.size || this.#next ? some : none;
    byId("more").hidden = !this.#next;
  }
}

function queryOf(form) {
  const { words, period, from, to, errors, slowerThanMs } = Object.fromEntries(form);
  const unixS = (text) => text && Date.parse(text) / 1000;
  // A field names a whole minute, and the last one is included.
  const times =
    period === "between" ? { since: unixS(from), until: to && unixS(to) + 60 } : { since: period && Date.now() / 1000 - period };
  const query = { q: words.trim(), ...times, errors: errors && "true", slower_than_ms: slowerThanMs };
  return Object.fromEntries(Object.entries(query).filter(([, value]) => value));
}

function linkTo(call) {
  const tag = (text, tone = "") => element("span", { className: `tag ${tone}` }, text);
  const tags = [
    call.status === "in_progress" && tag("In progress", "good"),
    call.status === "incomplete" && tag("Incomplete", "caution"),
    call.error_count && tag(counted(call.error_count, "error"), "bad"),
    call.agent && tag(call.agent, "good"),
    call.tool_count && tag(counted(call.tool_count, "tool")),
    call.interruption_count && tag(counted(call.interruption_count, "interruption")),
    call.slowest_wait_ms !== null && tag(`slowest ${inSeconds(call.slowest_wait_ms)}`),
  ];
  return element(
    "a",
    { href: `#calls/${call.id}` },
    element("b", { dir: "auto" }, call.preview || "Nothing was said"),
    element("small", {}, `${dayAndTime(call.started_at)} · ${clock(call.duration_ms)} · ${counted(call.turn_count, "turn")}`),
    element("span", { className: "tags" }, ...tags.filter(Boolean)),
  );
}
