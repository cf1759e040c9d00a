// The log of both sides' words, and the transcript that is made from it.

import { element, save } from "./dom.js";
import { inSeconds } from "./format.js";

const SPEAKERS = { user: "You", assistant: "Assistant" };
const UNFINISHED = { user: "still being transcribed", assistant: "still being written" };
// A reader who has scrolled further up than this is left there.
const FOLLOW_WITHIN_PX = 80;
// Dims words without changing the log's nodes, which a screen reader would read out again.
const UNPLAYED = window.Highlight ? new Highlight() : new Set();
CSS.highlights?.set("unplayed", UNPLAYED);

class Caption {
  #speaker;
  #onChange;
  #text = "";
  #heardChars = Infinity;
  // The words after `#heardChars` will never be played. Otherwise they are still to come.
  #struck = false;
  #faults = [];
  #notes = element("span", { className: "notes" });
  #standing = new Text();
  #unplayed = new Range();
  #words = element("p", { dir: "auto" }, this.#standing);
  #unfinished;

  /** `unfinished` is the remark that it carries until `finish`. */
  constructor(role, unfinished, onChange) {
    this.#speaker = SPEAKERS[role];
    this.#onChange = onChange;
    this.#unfinished = element("small", { className: "unfinished" }, unfinished);
    const heading = element("small", {}, element("b", {}, this.#speaker), this.#notes);
    this.node = element("div", { className: `caption ${role}` }, heading, this.#words, this.#unfinished);
    // Screen readers wait for the whole of it.
    this.node.setAttribute("aria-busy", "true");
  }

  get hasUnplayed() {
    return !this.#struck && Boolean(this.#rest);
  }

  append(delta) {
    const shown = this.#text ? delta : delta.trimStart();
    this.#text += shown;
    this.#standing.appendData(shown);
    this.#showRest();
  }

  note(text) {
    this.#notes.append(this.#notes.hasChildNodes() ? ` · ${text}` : text);
  }

  noteDelay(verb, delayMs) {
    this.note(`${verb} in ${inSeconds(delayMs)}`);
  }

  /** Dims what follows `played`, with which the text begins. */
  showPlayed(played) {
    this.#divide(played, false);
  }

  /** Strikes through what follows `heard`, with which the text begins. A later call corrects it. */
  strikeAfter(heard) {
    this.#divide(heard, true);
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
    this.#unfinished.remove();
    if (!this.#text && !this.#faults.length) this.node.remove();
    this.#onChange();
  }

  toString() {
    const rest = this.#rest && `${this.#struck ? "not heard" : "not played yet"}: ${this.#rest}`;
    const unfinished = this.#unfinished.parentNode && this.#unfinished.textContent;
    const remarks = [rest, unfinished, ...this.#faults].filter(Boolean);
    const parts = [this.#text.slice(0, this.#heardChars).trim(), ...remarks.map((remark) => `[${remark}]`)];
    return `${this.#speaker}: ${parts.filter(Boolean).join(" ")}`;
  }

  get #rest() {
    return this.#text.slice(this.#heardChars).trim();
  }

  #divide(heard, struck) {
    const heardChars = heard.trimStart().length;
    if (heardChars === this.#heardChars && struck === this.#struck) return;
    this.#heardChars = heardChars;
    this.#struck = struck;
    this.#showRest();
  }

  #showRest() {
    const rest = this.#rest;
    const restStart = rest ? this.#text.trimEnd().length - rest.length : this.#text.length;
    const standing = this.#struck ? this.#text.slice(0, restStart) : this.#text;
    if (this.#standing.length !== standing.length) this.#standing.data = standing;
    this.#words.querySelector("s")?.remove();
    if (rest && this.#struck) this.#words.append(element("s", { title: "Never heard" }, rest));
    if (this.hasUnplayed) {
      this.#unplayed.setStart(this.#standing, restStart);
      this.#unplayed.setEnd(this.#standing, standing.length);
      UNPLAYED.add(this.#unplayed);
    } else {
      UNPLAYED.delete(this.#unplayed);
    }
    this.#onChange();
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
      const nearEnd = this.#followedTop() - log.scrollTop < FOLLOW_WITHIN_PX;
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

  add(role, unfinished = UNFINISHED[role]) {
    if (this.#dividerDue) this.#put(element("p", { className: "divider" }, "New conversation"), "---");
    this.#dividerDue = false;
    const caption = new Caption(role, unfinished, () => this.#changed());
    this.#put(caption.node, caption);
    return caption;
  }

  download() {
    const text = [...this.#log.children].map((node) => `${this.#lines.get(node)}\n`).join("");
    save("antiphon-transcript.txt", new Blob([text], { type: "text/plain;charset=utf-8" }));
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
    if (this.#following) this.#log.scrollTop = Math.max(this.#log.scrollTop, this.#followedTop());
  }

  // The end of the log, unless that would put the word now playing above the middle of the view.
  #followedTop() {
    const log = this.#log;
    const endTop = log.scrollHeight - log.clientHeight;
    const [unplayed] = UNPLAYED;
    const line = unplayed?.getClientRects()[0];
    if (!line) return endTop;
    return Math.min(endTop, log.scrollTop + line.top - log.getBoundingClientRect().top - log.clientHeight / 2);
  }
}
