"""Writes one call's record, in steps that each leave it whole and free of card numbers."""

import contextlib
import math
import os
import shutil
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from antiphon_engine.contract.engine import EngineInfo
from antiphon_server.records import layout
from antiphon_server.records.cards.watch import CardWatch, Sound, Span
from antiphon_server.records.timeline import Timeline
from antiphon_server.records.writing.encoding import Encoder
from antiphon_server.records.writing.event_log import EventLog
from antiphon_server.records.writing.follower import CallFollower, Noted
from antiphon_server.records.writing.turns import Speech
from antiphon_server.session.settings import SessionSettings

_SUMMARY_EVERY_MS = 5000


@dataclass(frozen=True, slots=True)
class NewRecord:
    folder: Path
    started_at: float
    """Seconds since 1970."""
    settings: SessionSettings
    engine: EngineInfo
    masks_cards: bool
    keys: tuple[str, ...] = field(repr=False)
    """Those that the call may come to quote."""


class RecordWriter:
    """Any method but `close` raises `OSError` if the disk fails it."""

    def __init__(self, new: NewRecord) -> None:
        self._new = new
        self._cards = CardWatch() if new.masks_cards else None
        self._timeline = Timeline()
        self._summary_ms = -math.inf
        layout.make_folder(new.folder)
        self._log = EventLog(new.folder, self._cards)
        encoder = Encoder(new.keys, new.settings)
        self._follower = CallFollower(new.folder, new.engine, encoder, self._log, self._cards)

    def begin(self) -> None:
        new = self._new
        heading = {
            "version": layout.VERSION,
            "id": new.folder.name,
            "started_at": new.started_at,
            "engine": new.engine.name,
            "simulated": new.engine.simulated,
            "models": {model.role: model.name for model in reversed(new.engine.models)},
            "takes_own_turns": new.engine.takes_own_turns,
            "masks_cards": new.masks_cards,
        }
        self._follower.write_settings("record_started", heading)
        self._log.flush()
        self._settle_lines(math.inf)
        entry = layout.index_path(new.folder, new.started_at)
        layout.make_folder(entry.parent)
        os.close(layout.create_file(entry))

    def write(self, batch: Sequence[Noted], *, is_last: bool) -> None:
        follower, cards = self._follower, self._cards
        if not (batch or follower.waiting or is_last):
            return
        follower.follow(batch, is_last=is_last)
        settled_ms = math.inf
        sounds: list[Sound] = []
        if cards:
            cards.review(follower.now_ms, is_last=is_last)
            settled_ms, sounds = cards.settle(follower.now_ms)
            if is_last:
                settled_ms, sounds = math.inf, sounds + cards.hidden_sounds()
        self._erase([*sounds, *map(Speech, follower.unread_for_good)])
        follower.unread_for_good.clear()
        # The text goes first. If the disk fills, it is worth more than the audio.
        self._log.flush()
        self._settle_lines(settled_ms)
        self._flush_audio(is_last)
        if is_last or follower.now_ms - self._summary_ms >= _SUMMARY_EVERY_MS:
            self._write_summary("complete" if is_last else "in_progress")

    def mark_incomplete(self, reason: str) -> None:
        """A full disk may refuse this too. A reader then finds the record unlocked, and says so."""
        with contextlib.suppress(OSError):
            self._follower.write("record_stopped", {"reason": reason})
            self._log.flush()
            self._settle_lines(math.inf)
        with contextlib.suppress(OSError):
            self._write_summary("incomplete", reason)

    def discard(self) -> None:
        shutil.rmtree(self._new.folder, ignore_errors=True)
        with contextlib.suppress(OSError):
            layout.index_path(self._new.folder, self._new.started_at).unlink()

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._log.close()
        with contextlib.suppress(OSError):
            if self._follower.tape:
                self._follower.tape.file.close()

    def _settle_lines(self, before_ms: float) -> None:
        for line in self._log.settle(before_ms):
            self._timeline.add(line)

    def _erase(self, sounds: Iterable[Sound]) -> None:
        if tape := self._follower.tape:
            for name, channel in tape.channels.items():
                for span in dict.fromkeys(_spans_on(name, sounds)):
                    channel.erase(span)
                    ends = {"start_ms": max(0, round(span.start_ms)), "end_ms": round(span.end_ms)}
                    self._follower.write("audio_masked", {"channel": name, **ends})

    def _flush_audio(self, is_last: bool) -> None:
        follower, cards, tape = self._follower, self._cards, self._follower.tape
        if tape is None:
            return
        sounds: list[Sound] = []
        if cards and not is_last:
            end_ms = follower.caller_end_ms
            unread = follower.turns.all_unread(end_ms, is_wary=cards.expects_card(follower.now_ms))
            waiting = [*unread, follower.turns.undetected(end_ms)]
            sounds = [*cards.hidden_sounds(), *map(Speech, waiting)]
        for name, channel in tape.channels.items():
            channel.flush(_spans_on(name, sounds))
        if is_last:
            tape.file.resize(max(tape.caller.end, tape.reply.end))

    def _write_summary(self, status: str, reason: str | None = None) -> None:
        tape = self._follower.tape
        self._summary_ms = self._follower.now_ms
        audio_ms = int(tape.ms_of(tape.file.frames)) if tape else 0
        summary = self._timeline.stored_summary(max(self._summary_ms, audio_ms), status, reason)
        layout.write_summary(self._new.folder, summary)


def _spans_on(channel: str, sounds: Iterable[Sound]) -> list[Span]:
    return [span for sound in sounds for span in sound.spans().get(channel, ())]
