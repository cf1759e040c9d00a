"""The parts of a timed transcript in JSON, for uploads and the command line alike."""

import zlib
from collections.abc import Iterable

from antiphon_engine.contract.details import Word
from antiphon_server.transports.common.parsing import Json
from antiphon_server.transports.uploads.cues import TimedText


def segment_json(segment: TimedText) -> Json:
    """A figure that the model does not give is null, since 0 would claim that it was sure."""
    text = segment.text.encode()
    return {
        **_times(segment),
        "text": segment.text,
        "avg_logprob": segment.details.avg_logprob,
        "no_speech_prob": segment.details.no_speech_prob,
        # Whisper's sign of a repeating text, as OpenAI defines it.
        "compression_ratio": round(len(text) / len(zlib.compress(text)), 3),
    }


def words_json(segments: Iterable[TimedText]) -> list[Json]:
    return [
        {"word": word.text.strip(), **_times(word), "probability": word.probability}
        for segment in segments
        for word in segment.details.words
    ]


def _times(timed: TimedText | Word) -> Json:
    return {"start": round(timed.start_s, 3), "end": round(timed.end_s, 3)}
