"""The parts of a timed transcript in JSON, for uploads and the command line alike."""

import zlib
from collections.abc import Iterable

from antiphon_engine.contract.details import Gap, Word
from antiphon_server.transports.common.parsing import Json
from antiphon_server.transports.uploads.cues import TimedText
from antiphon_server.transports.uploads.merging import MergedTranscript


def segment_json(segment: TimedText) -> Json:
    """A segment of `verbose_json`.

    A figure that the model does not give is null, since 0 would claim that it was sure.
    """
    text = segment.text.encode()
    return {
        **_times(segment),
        "text": segment.text,
        **_channel(segment),
        "avg_logprob": segment.details.avg_logprob,
        "no_speech_prob": segment.details.no_speech_prob,
        # Whisper's sign of a repeating text, as OpenAI defines it.
        "compression_ratio": round(len(text) / len(zlib.compress(text)), 3),
    }


def words_json(segments: Iterable[TimedText]) -> list[Json]:
    return [
        {"word": word.text.strip(), **_times(word), "probability": word.probability}
        | _channel(segment)
        for segment in segments
        for word in segment.details.words
    ]


def speaker_segment_json(index: int, segment: TimedText) -> Json:
    """OpenAI's diarized segment. The first channel is speaker A."""
    return {
        "type": "transcript.text.segment",
        "id": f"seg_{index}",
        **_times(segment),
        "text": segment.text,
        "speaker": chr(ord("A") + (segment.channel or 0)),
        **_channel(segment),
    }


def summary_json(transcript: MergedTranscript) -> Json:
    """The fields of every JSON answer. Those about faults are there only if there are any."""
    faults = {
        "untranscribed": [_times(gap) for gap in transcript.gaps],
        "warnings": transcript.warnings,
    }
    return {
        "text": transcript.text,
        "languages": [{"code": code} for code in transcript.languages],
        **{name: value for name, value in faults.items() if value},
    }


def _channel(segment: TimedText) -> Json:
    return {} if segment.channel is None else {"channel": segment.channel}


def _times(timed: TimedText | Word | Gap) -> Json:
    return {"start": round(timed.start_s, 3), "end": round(timed.end_s, 3)}
