"""Where the caller's wait for each answer went."""

from dataclasses import dataclass

from antiphon_server.records.layout import Json


@dataclass(slots=True)
class _Wait:
    """Its later times are `wall_ms`, which audio that comes faster than real time does not move."""

    item_id: str | None
    start_ms: int
    committed_ms: int
    silence_ms: int = 0
    transcribed_ms: int = 0
    asked_ms: int = 0
    answered_ms: int | None = None

    def ended(self, response_id: str | None, end_ms: int, *, is_spoken: bool = False) -> Json:
        # A duplex model may answer before the transcript has come, so no part may start too soon.
        transcribed_ms = min(max(self.committed_ms, self.transcribed_ms), end_ms)
        asked_ms = min(max(transcribed_ms, self.asked_ms), end_ms)
        answered_ms = end_ms
        if is_spoken and self.answered_ms is not None:
            answered_ms = min(max(asked_ms, self.answered_ms), end_ms)
        parts = {
            "silence_ms": self.silence_ms,
            "transcript_ms": transcribed_ms - self.committed_ms,
            "model_ms": answered_ms - asked_ms,
            "voice_ms": end_ms - answered_ms,
            "other_ms": asked_ms - transcribed_ms,
        }
        names = {"item_id": self.item_id, "response_id": response_id}
        return {**names, "start_ms": self.start_ms, "total_ms": sum(parts.values()), **parts}


class Waits:
    """A reply answers the latest turn that has had none. Any other waits from when it is asked."""

    def __init__(self) -> None:
        self.ended: list[Json] = []
        self._transcribing: dict[str, _Wait] = {}
        self._unanswered: _Wait | None = None
        self._answering: dict[str, _Wait] = {}

    def on_turn(self, line: Json) -> None:
        # An assent is held on purpose, until the reply that it was said over has played.
        start_ms = line["at_ms"] if line["was_held"] else min(line["at_ms"], line["speech_end_ms"])
        wait = _Wait(line["item_id"], start_ms, line["wall_ms"], line["at_ms"] - start_ms)
        self._transcribing[line["item_id"]] = wait
        self._unanswered = wait

    def on_transcript(self, line: Json, *, ends_wait: bool) -> None:
        if wait := self._transcribing.pop(line["item_id"], None):
            wait.transcribed_ms = line["wall_ms"]
            if ends_wait:
                self.ended.append(wait.ended(None, line["wall_ms"]))

    def on_asked(self, response_id: str, line: Json) -> None:
        if response_id in self._answering:
            return
        wait, self._unanswered = self._unanswered, None
        wait = wait or _Wait(None, line["at_ms"], line["wall_ms"])
        wait.asked_ms = line["wall_ms"]
        self._answering[response_id] = wait

    def on_answered(self, line: Json) -> None:
        if wait := self._answering.get(line["response_id"]):
            wait.answered_ms = line["wall_ms"]

    def on_output(self, response_id: str, line: Json, *, is_spoken: bool) -> None:
        if wait := self._answering.pop(response_id, None):
            self.ended.append(wait.ended(response_id, line["wall_ms"], is_spoken=is_spoken))

    def forget_turn(self) -> None:
        """The turn will get no answer of its own."""
        self._unanswered = None
