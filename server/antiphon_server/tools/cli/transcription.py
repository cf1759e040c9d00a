"""The work of `antiphon transcribe`: plays a recording to a server, and writes out the result."""

import asyncio
import contextlib
import json
from collections.abc import Mapping

from tqdm import tqdm

from antiphon_engine.audio.pcm import LISTEN_RATE_HZ, Pcm, encode
from antiphon_server.client import ClientError, Session, connect
from antiphon_server.session.errors import Refused
from antiphon_server.setup.config import Config
from antiphon_server.tools import event_names as names
from antiphon_server.tools.cli.target import Target, reach
from antiphon_server.transports.uploads.decoding import raise_quiet_passages
from antiphon_server.transports.uploads.subtitles import to_srt, to_vtt
from antiphon_server.transports.uploads.timeline import Timeline, audio_input

_BAR = "{percentage:3.0f}%|{bar}| {n:.0f}/{total:.0f} s of audio [{elapsed}<{remaining}]"
_BAR_DELAY_S = 2
_HEARTBEAT = {"type": "session.heartbeat"}


async def transcribe(
    choice: Target | Config, samples: Pcm, hints: Mapping[str, object]
) -> tuple[Timeline, str | None]:
    """The transcript, and why it stops early if it does."""
    raise_quiet_passages(samples)
    timeline = Timeline(len(samples) / LISTEN_RATE_HZ)
    settings = {"type": "transcription", "audio": {"input": audio_input(hints)}}
    async with (
        reach(choice) as target,
        connect(target.url, api_key=target.api_key, settings=settings) as session,
    ):
        playing = asyncio.create_task(_play(session, samples))
        try:
            await _follow(session, timeline)
        except (ClientError, Refused) as error:
            return timeline, error.message
        finally:
            playing.cancel()
            await asyncio.wait([playing])
    return timeline, None


async def _play(session: Session, samples: Pcm) -> None:
    # The reader meets the same error, after the events that came before it.
    with contextlib.suppress(ClientError):
        await session.stream(encode(samples, "audio/pcm"))
        await session.send(_HEARTBEAT)
        # With something to commit, the only server that starts no turn is one shutting down,
        # and that one may have passed over speech.
        await session.stream(bytes(2))
        await session.commit()
        await session.send(_HEARTBEAT)


async def _follow(session: Session, timeline: Timeline) -> None:
    heartbeats, took_last_turn = 0, False
    ends_s: dict[str, float] = {}
    with tqdm(
        total=timeline.duration_s, bar_format=_BAR, delay=_BAR_DELAY_S, disable=None, leave=False
    ) as bar:
        async for event in session:
            timeline.follow(event)
            match event["type"]:
                case "session.heartbeat_ack":
                    heartbeats += 1
                case names.COMMITTED:
                    took_last_turn = heartbeats > 0
                case names.SPEECH_STOPPED:
                    ends_s[event["item_id"]] = event["audio_end_ms"] / 1000
                case names.TRANSCRIPT_DONE:
                    end_s = ends_s.pop(event["item_id"], timeline.duration_s)
                    bar.update(min(end_s, timeline.duration_s) - bar.n)
            if heartbeats == 2 and not timeline.open_turns:
                break
    if not took_last_turn:
        raise ClientError("server_shutting_down", "The server is shutting down.")


def render(timeline: Timeline, text_format: str) -> str:
    if text_format == "srt":
        return to_srt(timeline.segments)
    if text_format == "vtt":
        return to_vtt(timeline.segments)
    if text_format == "json":
        segments = [
            {
                "start": round(segment.start_s, 3),
                "end": round(segment.end_s, 3),
                "text": segment.text,
            }
            for segment in timeline.segments
        ]
        whole = {"text": timeline.text, "duration": round(timeline.duration_s, 3)}
        return json.dumps(whole | {"segments": segments}, ensure_ascii=False, indent=2) + "\n"
    return f"{timeline.text}\n"
