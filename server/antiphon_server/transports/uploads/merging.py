"""Merges the timelines of a recording's tracks into one transcript, in order of time."""

from collections import Counter

from antiphon_engine.contract.details import Gap
from antiphon_engine.text.spacing import separator
from antiphon_server.transports.uploads.cues import TimedText
from antiphon_server.transports.uploads.timeline import Timeline


class MergedTranscript:
    """The transcript of all of a recording's tracks.

    A lone track's text is passed on as it comes.

    With several, a segment waits until no track can still give one that starts before it.
    """

    def __init__(self) -> None:
        self.timelines = [Timeline()]
        self.text = ""
        self._order: list[tuple[Timeline, int]] = []
        self._taken: Counter[Timeline] = Counter()
        self._is_mid_turn = False
        """Part of a turn of the first track has been passed on, so the rest must follow it."""

    def segments(self, first: int = 0) -> list[TimedText]:
        return [timeline.segment(index) for timeline, index in self._order[first:]]

    @property
    def duration_s(self) -> float:
        """The length of the audio so far."""
        return self.timelines[0].duration_s

    @property
    def settled_s(self) -> float:
        return min(timeline.settled_s for timeline in self.timelines)

    @property
    def is_mid_speech(self) -> bool:
        return any(timeline.is_mid_speech for timeline in self.timelines)

    @property
    def awaits_text(self) -> bool:
        return any(timeline.awaits_text for timeline in self.timelines)

    @property
    def languages(self) -> list[str]:
        """The languages that were spoken. The one that is spoken for longest comes first."""
        spoken_ms: Counter[str] = Counter()
        for segment in self.segments():
            # A turn does not say how long its lesser languages were spoken.
            for rank, language in enumerate(segment.details.languages):
                spoken_ms[language] += 0 if rank else round(1e3 * (segment.end_s - segment.start_s))
        return [language for language, _ in spoken_ms.most_common()]

    @property
    def gaps(self) -> list[Gap]:
        return sorted(gap for timeline in self.timelines for gap in timeline.gaps)

    @property
    def warnings(self) -> list[str]:
        warnings = list(dict.fromkeys(w for line in self.timelines for w in line.warnings))
        if gaps := self.gaps:
            first = f"What sounds like speech from {gaps[0].start_s:.1f} to {gaps[0].end_s:.1f} s"
            more = f", nor did {len(gaps) - 1} more" if gaps[1:] else ""
            warnings.append(f"{first} gave no text{more}.")
        return warnings

    def advance(self, timeline: Timeline, delta: str = "") -> str:
        """Take in a timeline's change.

        Call it whenever a timeline changes, with the text that it gained. Gives what is new.
        """
        passed = ""
        if timeline is self.timelines[0] and (self._is_mid_turn or len(self.timelines) == 1):
            self.text += (passed := delta)
            self._is_mid_turn = timeline.is_mid_text
            while self._next(timeline):
                self._take(timeline)
        return passed if self._is_mid_turn else passed + self._release(self.settled_s)

    def finish(self) -> str:
        """Take in all that still waits, including turns that were cut short. Gives what is new."""
        for timeline in self.timelines:
            timeline.cut_short()
        return self.advance(self.timelines[0]) + self._release(float("inf"))

    def _release(self, until_s: float) -> str:
        length = len(self.text)
        while heads := [(head, line) for line in self.timelines if (head := self._next(line))]:
            segment, timeline = min(heads, key=lambda head: head[0].start_s)
            if segment.start_s > until_s:
                break
            self.text += separator(self.text, segment.text) + segment.text
            self._take(timeline)
        return self.text[length:]

    def _next(self, timeline: Timeline) -> TimedText | None:
        index = self._taken[timeline]
        return timeline.segments[index] if index < len(timeline.segments) else None

    def _take(self, timeline: Timeline) -> None:
        self._order.append((timeline, self._taken[timeline]))
        self._taken[timeline] += 1
