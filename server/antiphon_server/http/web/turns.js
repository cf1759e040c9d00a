// The user's side: captions each turn, and knows when it ended.

const TRANSCRIPTION = "conversation.item.input_audio_transcription";

function noSpeechIn({ name, wasCut }) {
  return `No speech was found in ${wasCut ? "that part" : name}.`;
}

export class Turns {
  /** The server has heard speech begin, and has not yet ended the turn. */
  speaking = false;
  #captions;
  #open = new Map();
  // A file's turn, until the server gives it an id.
  #expected = null;
  #unansweredAtMs = null;
  #onSettled = null;

  constructor(captions) {
    this.#captions = captions;
  }

  onEvent(event) {
    switch (event.type) {
      case "input_audio_buffer.overlap_started":
        this.speaking = true;
        break;
      case "input_audio_buffer.overlap_dismissed":
        this.speaking = false;
        break;
      case "input_audio_buffer.speech_started":
        this.speaking = true;
        this.#unansweredAtMs = null;
        this.#turn(event.item_id);
        break;
      case "input_audio_buffer.committed":
        this.speaking = false;
        this.#unansweredAtMs = this.#turn(event.item_id).endedAtMs ??= performance.now();
        break;
      case "response.listen":
        this.#unansweredAtMs = null;
        break;
      case `${TRANSCRIPTION}.delta`:
        this.#turn(event.item_id).caption.append(event.delta);
        break;
      case `${TRANSCRIPTION}.completed`: {
        const { caption, endedAtMs, file } = this.#turn(event.item_id);
        caption.noteDelay("transcribed", performance.now() - endedAtMs);
        this.#finish(event.item_id, file && !event.transcript.trim() ? noSpeechIn(file) : "");
        break;
      }
      case `${TRANSCRIPTION}.failed`:
        this.#finish(event.item_id, `Not transcribed: ${event.error.message}`);
        break;
    }
  }

  /** The next turn is `file`, which has a `name` and says by its end if it `wasCut`. Returns its caption. */
  expectFile(file) {
    this.#expected = { ...this.#newTurn(), file };
    return this.#expected.caption;
  }

  get transcribingFile() {
    return [this.#expected, ...this.#open.values()].some((turn) => turn?.file);
  }

  /** The user fell silent at this time, which is before the server could be sure of it. */
  endedAt(itemId, atMs) {
    this.#turn(itemId).endedAtMs = atMs;
  }

  /** When the newest turn ended, or null if a reply has already taken it. */
  takeUnanswered() {
    const atMs = this.#unansweredAtMs;
    this.#unansweredAtMs = null;
    return atMs;
  }

  /** Resolves when every turn has its transcript. */
  async settled() {
    if (this.#open.size) await new Promise((resolve) => (this.#onSettled = resolve));
  }

  close() {
    const fault = "The conversation ended before this was transcribed.";
    for (const itemId of this.#open.keys()) this.#finish(itemId, fault);
    this.#expected?.caption.finish(fault);
  }

  #turn(itemId) {
    if (!this.#open.has(itemId)) {
      this.#open.set(itemId, this.#expected ?? this.#newTurn());
      this.#expected = null;
    }
    return this.#open.get(itemId);
  }

  #newTurn() {
    return { caption: this.#captions.add("user"), endedAtMs: null };
  }

  #finish(itemId, fault = "") {
    this.#turn(itemId).caption.finish(fault);
    this.#open.delete(itemId);
    if (!this.#open.size) this.#onSettled?.();
  }
}
