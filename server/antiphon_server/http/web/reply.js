// One reply's caption, and where in its audio each part of the text falls.

// A brisk speaker, assumed for words whose audio has not all come.
const MIN_MS_PER_CHAR = 55;
const WORDS = new Intl.Segmenter(undefined, { granularity: "word" });

export class Reply {
  itemId = null;
  /** Null until the server has finished making it. */
  status = null;
  #askedAtMs;
  #text = "";
  #clauses = [];

  /** `askedAtMs` is when the user last finished speaking, if that turn is unanswered. */
  constructor(id, caption, askedAtMs) {
    this.id = id;
    this.caption = caption;
    this.#askedAtMs = askedAtMs;
  }

  get lengthChars() {
    return this.#text.length;
  }

  /** `startMs` is how far into the reply's audio these words begin. */
  addText(delta, startMs) {
    if (this.#clauses.at(-1)?.startMs !== startMs) this.#clauses.push({ startMs, startChars: this.lengthChars });
    this.#text += delta;
    this.caption.append(delta);
  }

  sounded(atMs) {
    if (this.#askedAtMs !== null) this.caption.noteDelay("answered", atMs - this.#askedAtMs);
    this.#askedAtMs = null;
  }

  finish({ status, status_details: details }) {
    this.status = status;
    this.caption.finish(status === "failed" ? `The reply failed: ${details.error.message}` : "");
    if (status === "incomplete") this.caption.note("reached its length limit");
  }

  /** The server is gone, so the page must judge what was heard. `audioMs` is how much audio came. */
  abandon(playedMs, audioMs = 0) {
    const heardChars = this.#charsAt(playedMs, audioMs);
    this.caption.strikeAfter(this.#text.slice(0, WORDS.segment(this.#text).containing(heardChars)?.index));
    this.caption.finish("The conversation ended before all of this was played.");
  }

  #charsAt(playedMs, audioMs) {
    const index = this.#clauses.findLastIndex(({ startMs }) => startMs < playedMs);
    if (index < 0) return 0;
    const { startMs, startChars } = this.#clauses[index];
    const next = this.#clauses[index + 1];
    const chars = (next?.startChars ?? this.lengthChars) - startChars;
    const isWhole = this.status === "completed" && audioMs > startMs;
    const endMs = next?.startMs ?? (isWhole ? audioMs : Math.max(audioMs, startMs + chars * MIN_MS_PER_CHAR));
    return startChars + Math.floor(chars * Math.min(1, (playedMs - startMs) / (endMs - startMs)));
  }
}
