"""A run's figures: the JSON that is saved, and the table that is printed."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from pydantic import BaseModel, Field, computed_field

from antiphon_server.tools.bench.caller import DialectName, Timings

# Past this, the load generator's own lateness is a visible part of the figures.
_NOTABLE_LAG_MS = 20
_STALLED_SHARE_LIMIT = 0.02
_CONVERSATION_FIELDS = {"refused_streams", "stalled_share", "reply_ms"}


class Spread(BaseModel):
    p50: float
    p95: float
    max: float


class Level(BaseModel):
    streams: int = Field(ge=1)
    turns: int
    failed_streams: int
    first_failure: str | None
    transcript_ms: Spread | None
    first_audio_ms: Spread | None
    send_lag_ms: Spread | None
    holds: bool
    refused_streams: int = 0
    """These count as failed too."""
    stalled_share: float = 0.0
    reply_ms: Spread | None = None


class Report(BaseModel):
    version: Literal[1] = 1
    dialect: DialectName = "openai"
    turn_detection: Literal["manual", "server_vad"]
    silence_wait_ms: int
    replies: bool
    conversations: bool = False
    seconds: float
    limit_ms: float
    levels: list[Level] = []

    @computed_field  # type: ignore[prop-decorator]
    @property
    def capacity_streams(self) -> int:
        """The most streams that held, with every smaller level holding too."""
        broke_at = min((level.streams for level in self.levels if not level.holds), default=np.inf)
        return max((level.streams for level in self.levels if level.streams < broke_at), default=0)

    def headline(self, level: Level) -> Spread | None:
        """The wait that the limit applies to."""
        return level.first_audio_ms if self.replies else level.transcript_ms

    def add(self, callers: Sequence[Timings]) -> Level:
        failures = [caller.failure for caller in callers if caller.failure]
        replies_ms = [ms for caller in callers for ms in caller.reply_ms]
        transcripts_ms = [ms for caller in callers for ms in caller.transcript_ms]
        level = Level(
            streams=len(callers),
            turns=len(replies_ms if self.conversations else transcripts_ms),
            failed_streams=len(failures),
            first_failure=failures[0] if failures else None,
            transcript_ms=_spread(transcripts_ms),
            first_audio_ms=_spread([ms for caller in callers for ms in caller.first_audio_ms]),
            send_lag_ms=_spread([ms for caller in callers for ms in caller.send_lag_ms]),
            holds=False,
            refused_streams=sum(caller.refused for caller in callers),
            stalled_share=sum(c.stalled_replies for c in callers) / max(1, len(replies_ms)),
            reply_ms=_spread(replies_ms),
        )
        wait = self.headline(level)
        in_time = wait is not None and wait.p95 <= self.limit_ms
        level.holds = in_time and not failures and level.stalled_share < _STALLED_SHARE_LIMIT
        self.levels.append(level)
        return level

    def is_overloaded(self, level: Level) -> bool:
        wait = self.headline(level)
        return bool(level.failed_streams) or wait is None or wait.p95 > 2 * self.limit_ms

    def as_json(self) -> str:
        """The report, in the stored format. Only a run of conversations has their fields."""
        if self.conversations:
            return self.model_dump_json(indent=2)
        return self.model_dump_json(
            indent=2, exclude={"conversations": True, "levels": {"__all__": _CONVERSATION_FIELDS}}
        )


def _spread(values_ms: Sequence[float]) -> Spread | None:
    if not values_ms:
        return None
    p50, p95, most = np.percentile(values_ms, [50, 95, 100]).round(1).tolist()
    return Spread(p50=p50, p95=p95, max=most)


def heading(report: Report) -> str:
    if report.turn_detection == "manual":
        start = "a turn's last sample"
    elif report.conversations:
        start = f"the end of speech ({report.silence_wait_ms} ms silence wait included)"
    else:
        start = f"the end of a turn's {report.silence_wait_ms} ms silence wait (not counted)"
    ends = "its final transcript" + (" and to the reply's first audio" if report.replies else "")
    audio = ["audio p50", "audio p95"] if report.replies else []
    talk = ["stalled", "refused"] if report.conversations else []
    columns = ["streams", "turns", "failed", "text p50", "text p95", *audio, *talk, "holds"]
    return f"Milliseconds from {start} to {ends}.\n{_cells(columns)}"


def row(report: Report, level: Level) -> str:
    cells: list[object] = [level.streams, level.turns, level.failed_streams]
    for spread in (level.transcript_ms, level.first_audio_ms)[: 1 + report.replies]:
        cells += [round(spread.p50), round(spread.p95)] if spread else ["-", "-"]
    if report.conversations:
        cells += [f"{level.stalled_share:.1%}", level.refused_streams]
    lines = [_cells([*cells, "yes" if level.holds else "no"])]
    if level.first_failure:
        lines.append(f"  First failure: {level.first_failure}")
    if level.send_lag_ms and level.send_lag_ms.p95 > _NOTABLE_LAG_MS:
        lines.append(f"  Audio left {level.send_lag_ms.p95:.0f} ms late at p95, which is counted.")
    return "\n".join(lines)


def verdict(report: Report) -> str:
    limit = f"p95 {report.limit_ms:g} ms"
    if report.conversations:
        limit += f", with under {_STALLED_SHARE_LIMIT:.0%} of replies stalling"
    if not report.capacity_streams:
        return f"No level held within {limit}."
    at_least = "at least " if all(level.holds for level in report.levels) else ""
    unit = "conversation" if report.conversations else "stream"
    plural = "" if report.capacity_streams == 1 else "s"
    return f"Capacity: {at_least}{report.capacity_streams} {unit}{plural} within {limit}."


def _cells(cells: Sequence[object]) -> str:
    return "".join(f"{cell!s:>11}" for cell in cells)
