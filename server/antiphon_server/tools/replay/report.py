"""What a run tells its user, and what a failed one leaves on disk."""

import itertools
import tempfile
from collections.abc import Iterator
from pathlib import Path

import orjson

from antiphon_engine.audio.pcm import decode, to_wav
from antiphon_server.tools import event_names as names
from antiphon_server.tools.replay.player import Outcome
from antiphon_server.tools.replay.run_log import COMMIT, LoggedEvent, LoggedReply, RunLog
from antiphon_server.tools.replay.wording import words_of

_SHOWN_CHARS = 100
_DELTAS = (names.REPLY_AUDIO, *names.REPLY_TEXT)


def describe(outcome: Outcome) -> str:
    log, path = outcome.log, outcome.scenario.path
    lines = [f"{'FAIL' if outcome.failure else 'PASS'} {path} ({outcome.duration_s:.1f} s)"]
    for number, end in enumerate(log.turn_ends, 1):
        text = _quoted(end["transcript"]) if "transcript" in end else "failed"
        lines.append(f"turn {number}: {text}")
    for number, reply in enumerate(log.replies, 1):
        lines += [f"reply {number}: {_quoted(reply.text)}", f"  {_lengths(reply)}"]
    for call in log.calls:
        lines.append(f"tool call: {call.item['name']} {_quoted(call.item['arguments'])}")
    if outcome.failure:
        lines.append(f"{path}:{outcome.line}: {outcome.failure}")
    if outcome.timed_out:
        lines += _timeout_report(log)
    return "\n  ".join(lines)


def _quoted(text: str) -> str:
    return repr(text if len(text) <= _SHOWN_CHARS else f"{text[:_SHOWN_CHARS]}...")


def _lengths(reply: LoggedReply) -> str:
    limit = reply.response["max_output_tokens"]
    requested = "no limit" if limit == "inf" else f"at most {limit} tokens"
    tokens = "" if reply.output_tokens is None else f"{reply.output_tokens} tokens, "
    emitted = f"{tokens}{len(words_of(reply.text))} words, {reply.audio_ms} ms of audio"
    return f"{reply.response['status']}; requested: {requested}; emitted: {emitted}"


def _timeout_report(log: RunLog) -> Iterator[str]:
    entries = log.since_last_turn()
    committed = bool(entries) and entries[0].event["type"] in (COMMIT, names.COMMITTED)
    yield _diagnosis([e.event["type"] for e in entries if e.sender == "server"], committed)
    yield "Events since the last commit:" if committed else "Events since the session opened:"
    for _, group in itertools.groupby(entries, _kind):
        first, *rest = group
        arrow = ">" if first.sender == "client" else "<"
        repeats = f" (x{len(rest) + 1})" if rest else ""
        yield f"  {first.time_s - entries[0].time_s:+8.3f} s {arrow} {_kind(first)}{repeats}"


def _kind(entry: LoggedEvent) -> str:
    """An event's type, with all deltas as one.

    A reply's words and audio alternate, and would fill the screen.
    """
    return "response.*.delta" if entry.event["type"] in _DELTAS else str(entry.event["type"])


def _diagnosis(kinds: list[str], committed: bool) -> str:
    decisions = [k for k in kinds if k in ("response.listen", "response.created", "response.done")]
    if decisions:
        return {
            "response.listen": "The model chose to listen: it took the turn and stayed silent.",
            "response.created": "A reply began and has not ended.",
            "response.done": "A reply came and ended.",
        }[decisions[-1]]
    if not committed:
        return "Nothing came, and no turn was committed. A turn ends with a commit or a pause."
    if names.TRANSCRIPT_DONE in kinds:
        return (
            "Nothing came from the model after the transcript: no reply, and no choice to listen."
        )
    return "Nothing came from the model: no transcript, no reply, and no choice to listen."


def keep_evidence(outcome: Outcome, parent: Path | None) -> Path:
    """Save the run in a new folder, which only its owner can read."""
    if parent:
        parent.mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix=f"replay-{outcome.scenario.path.stem[:60]}-", dir=parent))
    log = outcome.log
    lines = (
        orjson.dumps({"time_s": round(time_s, 3), "sender": sender, "event": event}) + b"\n"
        for time_s, sender, event in log.entries
    )
    (folder / "events.jsonl").write_bytes(b"".join(lines))
    recordings = {f"reply-{n}": (r.audio, r.format) for n, r in enumerate(log.replies, 1)}
    recordings["input"] = log.input_audio, log.input_format
    for name, (audio, sent_as) in recordings.items():
        wav = to_wav(decode(bytes(audio), sent_as.type), sent_as.rate_hz)
        (folder / f"{name}.wav").write_bytes(wav)
    return folder
