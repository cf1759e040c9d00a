"""An upload's answer in OpenAI's formats, whole or as a stream of events."""

from collections.abc import Iterator

import orjson
from starlette.responses import PlainTextResponse, Response

from antiphon_server.transports.common.parsing import Json
from antiphon_server.transports.uploads import formats
from antiphon_server.transports.uploads.form import Options
from antiphon_server.transports.uploads.merging import MergedTranscript
from antiphon_server.transports.uploads.subtitles import to_srt, to_vtt


def whole(transcript: MergedTranscript, options: Options) -> Response:
    """The answer to an upload that is not streamed.

    Takes time in proportion to the transcript, so call it in a thread.
    """
    segments, warnings = transcript.segments(), " ".join(transcript.warnings)
    headers = {"X-Antiphon-Warning": warnings} if warnings else None
    body = formats.summary_json(transcript)
    body["usage"] = {"type": "duration", "seconds": transcript.duration_s}
    timed = {"task": "transcribe", "duration": transcript.duration_s}
    match options.response_format:
        case "text":
            return PlainTextResponse(f"{transcript.text}\n", headers=headers)
        case "srt":
            return PlainTextResponse(to_srt(segments), headers=headers)
        case "vtt":
            return PlainTextResponse(to_vtt(segments), headers=headers, media_type="text/vtt")
        case "diarized_json":
            body |= timed
            body["segments"] = [formats.speaker_segment_json(*pair) for pair in enumerate(segments)]
        case "verbose_json":
            # OpenAI's types require these three, which describe Whisper's own decoding loop.
            decoding = {"seek": 0, "tokens": [], "temperature": options.temperature or 0.0}
            body |= timed
            body["language"] = options.language or next(iter(transcript.languages), "unknown")
            body["segments"] = [
                {"id": index, **formats.segment_json(segment), **decoding}
                for index, segment in enumerate(segments)
            ]
            if "word" in options.timestamp_granularities:
                body["words"] = formats.words_json(segments)
    return Response(orjson.dumps(body), headers=headers, media_type="application/json")


class StreamEvents:
    def __init__(self, transcript: MergedTranscript, options: Options) -> None:
        self._transcript = transcript
        self._names_speakers = options.response_format == "diarized_json"
        self._sent_segments = 0

    def progress(self, text: str) -> Iterator[Json]:
        if text:
            yield {"type": "transcript.text.delta", "delta": text}
        if self._names_speakers:
            for segment in self._transcript.segments(self._sent_segments):
                yield formats.speaker_segment_json(self._sent_segments, segment)
                self._sent_segments += 1

    def done(self) -> Json:
        # OpenAI's type for this event counts only tokens. Antiphon counts seconds, and no tokens.
        tokens = {"type": "tokens", "input_tokens": 0, "output_tokens": 0, "total_tokens": 0}
        usage = tokens | {"seconds": self._transcript.duration_s}
        summary = formats.summary_json(self._transcript)
        return {"type": "transcript.text.done", **summary, "usage": usage}
