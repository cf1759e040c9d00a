// One reply's caption, and where in its audio each part of the text falls.

// A brisk speaker, assumed for words whose audio has not all come.
const MIN_MS_PER_LETTER = 55;
const LETTERS_PER_DIGIT = 5;
const WORDS = new Intl.Segmenter(undefined, { granularity: "word" });

export class Reply {
  itemId = null;
  /** Null until the server has finished making it. */
  status = null;
  /** How much of its audio has come. */
  audioMs = 0;
  #askedAtMs;
  #text = "";
  #clauses = [];

  /** `askedAtMs` is when the user last finished speaking, if that turn is unanswered. */
  constructor(id, caption, askedAtMs) {
    this.id = id;
    this.caption = caption;
    this.#askedAtMs = askedAtMs;
    caption.showPlayed("");
  }

  /** Words come just before their audio. */
  addText(delta) {
    const startMs = this.audioMs;
    if (this.#clauses.at(-1)?.startMs !== startMs) this.#clauses.push({ startMs, startChars: this.#text.length });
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

  showPlayed(playedMs) {
    this.caption.showPlayed(this.#wordsBy(playedMs));
  }

  /** By the page's own estimate, which stands until the server says what was heard. */
  strike(playedMs) {
    this.caption.strikeAfter(this.#wordsBy(playedMs));
  }

  /** The server is gone, so the estimate is final. */
  abandon(playedMs) {
    this.strike(playedMs);
    this.caption.finish("The conversation ended before all of this was played.");
  }

  // The whole words that have been played by then.
  #wordsBy(playedMs) {
    const index = this.#clauses.findLastIndex(({ startMs }) => startMs < playedMs);
    if (index < 0) return "";
    const { startMs, startChars } = this.#clauses[index];
    const next = this.#clauses[index + 1];
    const weights = this.#text.slice(startChars, next?.startChars).split("").map(lettersIn);
    const letters = weights.reduce((sum, weight) => sum + weight, 0);
    const isWhole = this.status === "completed" && this.audioMs > startMs;
    const endMs = next?.startMs ?? Math.max(this.audioMs, isWhole ? 0 : startMs + letters * MIN_MS_PER_LETTER);
    let left = (letters * (playedMs - startMs)) / (endMs - startMs);
    const chars = startChars + weights.filter((weight) => (left -= weight) >= 0).length;
    return this.#text.slice(0, WORDS.segment(this.#text).containing(chars)?.index);
  }
}

/** About how many letters it takes to say a character. */
function lettersIn(char) {
  return /\d/.test(char) ? LETTERS_PER_DIGIT : 1;
}
