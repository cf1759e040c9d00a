// A recorded call's transcript: it plays from any word, and marks the word that is playing.

import { element } from "./dom.js";
import { clock } from "./format.js";
import { rowsOf } from "./record-rows.js";
import { on } from "./view.js";

const PLAYABLE = ".time, .word";

export class Transcript {
  node = element("ol");
  #rows;
  #words;
  #playing = [];
  #followedRow = null;

  /** `actions` has `play(fromMs)` and `loadModelInput(responseId)`. */
  constructor(call, { play, loadModelInput }) {
    this.#rows = rowsOf(call, loadModelInput).map(({ atMs, kind, children }) => {
      const time = element("button", { className: "time", startMs: atMs, ariaLabel: `Play from ${clock(atMs)}` }, clock(atMs));
      return element("li", { className: kind, atMs }, time, element("div", {}, ...children));
    });
    for (const row of this.#rows) this.node.append(row);
    this.#words = [...this.node.querySelectorAll("p > .word")];
    on(this.node, "click", ({ target }) => {
      // A drag that selects text ends in a click too.
      if (target.matches(".time") || (target.matches(".word") && getSelection().isCollapsed)) play(target.startMs);
    });
    on(this.node, "keydown", (event) => {
      if (!event.target.matches(PLAYABLE) || event.altKey) return;
      if (event.key === "Enter" && event.target.matches(".word")) play(event.target.startMs);
      const next = neighbour(event.target, event.key);
      if (next) event.preventDefault();
      next?.focus();
    });
  }

  /** Scrolls with the sound, unless the reader has scrolled away from it. */
  follow(positionMs, isPlaying) {
    const playing = this.#words.filter(({ startMs, endMs }) => startMs <= positionMs && positionMs < endMs);
    for (const word of this.#playing) word.classList.toggle("now", playing.includes(word));
    for (const word of playing) word.classList.add("now");
    this.#playing = playing;
    const row = playing.at(-1)?.closest("li");
    if (!row || row === this.#followedRow) return;
    if (isPlaying && (!this.#followedRow || isInView(this.#followedRow))) row.scrollIntoView({ block: "nearest" });
    this.#followedRow = row;
  }

  reveal(positionMs) {
    this.#rows.findLast(({ atMs }) => atMs <= positionMs)?.scrollIntoView({ block: "nearest" });
  }
}

/** Left and right move among a row's words, and up and down among rows. */
function neighbour(node, key) {
  const row = node.closest("li");
  const stops = [...row.querySelectorAll(PLAYABLE)];
  return {
    ArrowLeft: stops[stops.indexOf(node) - 1],
    ArrowRight: stops[stops.indexOf(node) + 1],
    ArrowUp: row.previousSibling?.firstChild,
    ArrowDown: row.nextSibling?.firstChild,
  }[key];
}

function isInView(node) {
  const { top, bottom } = node.getBoundingClientRect();
  return bottom > 0 && top < innerHeight;
}
