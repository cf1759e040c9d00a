// The log of both sides' words, and the transcript that is made from it.

import { element } from "./dom.js";

const SPEAKERS = { user: "You", assistant: "Assistant" };
// A reader who has scrolled further up than this is left there.
const FOLLOW_WITHIN_PX = 80;

class Caption {
  #speaker;
  #onChange;
  #text = "";
  #heardChars = Infinity;
  #faults = [];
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

  /** Strikes through what follows `heard`, with which the text begins. A later call corrects it. */
  strikeAfter(heard) {
    this.#heardChars = heard.trimStart().length;
    const unheard = this.#unheard;
    if (!unheard) return this.#words.replaceChildren(this.#text);
    const standing = this.#text.trimEnd().slice(0, -unheard.length);
    this.#words.replaceChildren(standing, element("s", { title: "Never heard" }, unheard));
  }

  addFault(fault) {
    this.#faults.push(fault);
    this.node.append(element("small", { className: "fault" }, fault));
    this.#onChange();
  }

  /** A caption that ends with nothing to show, such as a cough's, goes away. */
  finish(fault = "") {
    if (fault) this.addFault(fault);
    this.node.setAttribute("aria-busy", "false");
    this.#words.normalize();
    if (!this.#text && !this.#faults.length) this.node.remove();
    this.#onChange();
  }

  toString() {
    const remarks = [this.#unheard && `not heard: ${this.#unheard}`, ...this.#faults].filter(Boolean);
    const parts = [this.#text.slice(0, this.#heardChars).trim(), ...remarks.map((remark) => `[${remark}]`)];
    return `${this.#speaker}: ${parts.filter(Boolean).join(" ")}`;
  }

  get #unheard() {
    return this.#text.slice(this.#heardChars).trim();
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
