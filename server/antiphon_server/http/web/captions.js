// The log of both sides' words, and the transcript that is made from it.

import { element } from "./dom.js";

const SPEAKERS = { user: "You", assistant: "Assistant" };
// A reader who has scrolled further up than this is left there.
const FOLLOW_WITHIN_PX = 80;

class Caption {
  #speaker;
  #onChange;
  #text = "";
  #unheard = "";
  #fault = "";
  #notes = element("span", { className: "notes" });
  #words = element("p", { dir: "auto" });

  constructor(role, onChange) {
    this.#speaker = SPEAKERS[role];
    this.#onChange = onChange;
    const heading = element("small", {}, element("b", {}, this.#speaker), this.#notes);
    this.node = element("div", { className: `caption ${role}` }, heading, this.#words);
    // Screen readers wait for the whole of it.
    this.node.setAttribute("aria-busy", "true");
  }

  append(delta) {
    const shown = this.#text ? delta : delta.trimStart();
    this.#text += shown;
    if (shown) this.#words.append(shown);
    this.#onChange();
  }

  note(text) {
    this.#notes.append(this.#notes.hasChildNodes() ? ` · ${text}` : text);
  }

  noteDelay(verb, delayMs) {
    this.note(`${verb} in ${(delayMs / 1000).toFixed(2)} s`);
  }

  /** Strikes through what follows `heard`, with which the text begins. */
  strikeAfter(heard) {
    this.#unheard = this.#text.slice(heard.trimStart().length).trim();
    if (!this.#unheard) return;
    this.#text = this.#text.trimEnd().slice(0, -this.#unheard.length);
    this.#words.replaceChildren(this.#text, element("s", { title: "Never heard" }, this.#unheard));
  }

  /** A caption that ends with nothing to show, such as a cough's, goes away. */
  finish(fault = "") {
    this.#fault ||= fault;
    this.node.setAttribute("aria-busy", "false");
    this.#words.normalize();
    if (fault) this.node.append(element("small", { className: "fault" }, fault));
    else if (!this.#text) this.node.remove();
    this.#onChange();
  }

  toString() {
    const parts = [this.#text.trim(), this.#unheard && `[not heard: ${this.#unheard}]`, this.#fault && `[${this.#fault}]`];
    return `${this.#speaker}: ${parts.filter(Boolean).join(" ")}`;
  }
}

export class Captions {
  #log;
  #onChange;
  #lines = new WeakMap();
  #dividerDue = false;
  #following = true;
  #frame = null;

  constructor(log, onChange) {
    this.#log = log;
    this.#onChange = onChange;
    let lastTop = 0;
    log.addEventListener("scroll", () => {
      const nearEnd = log.scrollHeight - log.scrollTop - log.clientHeight < FOLLOW_WITHIN_PX;
      this.#following = nearEnd || (this.#following && log.scrollTop >= lastTop);
      lastTop = log.scrollTop;
    });
    new ResizeObserver(() => this.#follow()).observe(log);
  }

  get isEmpty() {
    return !this.#log.hasChildNodes();
  }

  /** The model remembers nothing from before this point. */
  beginConversation() {
    this.#dividerDue = !this.isEmpty;
  }

  add(role) {
    if (this.#dividerDue) this.#put(element("p", { className: "divider" }, "New conversation"), "---");
    this.#dividerDue = false;
    const caption = new Caption(role, () => this.#changed());
    this.#put(caption.node, caption);
    return caption;
  }

  download() {
    const text = [...this.#log.children].map((node) => `${this.#lines.get(node)}\n`).join("");
    const href = URL.createObjectURL(new Blob([text], { type: "text/plain;charset=utf-8" }));
    element("a", { href, download: "antiphon-transcript.txt" }).click();
    URL.revokeObjectURL(href);
  }

  #put(node, line) {
    this.#lines.set(node, line);
    this.#log.append(node);
    this.#changed();
  }

  #changed() {
    // Scrolling forces a layout, and a burst of deltas must not hold up the audio behind it.
    this.#frame ??= requestAnimationFrame(() => {
      this.#frame = null;
      this.#follow();
      this.#onChange();
    });
  }

  #follow() {
    if (this.#following) this.#log.scrollTop = this.#log.scrollHeight;
  }
}
