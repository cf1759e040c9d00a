"""Timed text as SubRip (SRT) and WebVTT."""

import html
import re
from collections.abc import Sequence

from antiphon_server.transports.uploads.cues import Cue, TimedText, to_cues

# SRT has no escapes. A word joiner, which is invisible, keeps players from seeing markup.
_SRT_MARKUP = re.compile(r"<(?=[/\w])|\{(?=\\)|--(?=>)")
_WORD_JOINER = "\u2060"


def to_srt(segments: Sequence[TimedText]) -> str:
    return "".join(
        f"{number}\n{_span(cue, ',')}\n{_SRT_MARKUP.sub(_defuse, cue.text)}\n\n"
        for number, cue in enumerate(to_cues(segments), 1)
    )


def to_vtt(segments: Sequence[TimedText]) -> str:
    return "WEBVTT\n\n" + "".join(
        f"{_span(cue, '.')}\n{html.escape(cue.text, quote=False)}\n\n" for cue in to_cues(segments)
    )


def _defuse(markup: re.Match[str]) -> str:
    return markup.group() + _WORD_JOINER


def _span(cue: Cue, decimal_mark: str) -> str:
    return f"{_clock(cue.start_s, decimal_mark)} --> {_clock(cue.end_s, decimal_mark)}"


def _clock(time_s: float, decimal_mark: str) -> str:
    seconds, ms = divmod(round(time_s * 1000), 1000)
    minutes, seconds = divmod(seconds, 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours:02}:{minutes:02}:{seconds:02}{decimal_mark}{ms:03}"
