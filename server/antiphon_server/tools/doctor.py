"""The work of `antiphon doctor`."""

import asyncio
import dataclasses
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from antiphon_engine.contract.errors import StartupError
from antiphon_server.agents.checks import examine_agents
from antiphon_server.client import ClientError, Session, connect
from antiphon_server.client_socket.errors import error_in
from antiphon_server.hosting.server import listen
from antiphon_server.setup.checks import Finding, attempt, examine
from antiphon_server.setup.config import Config
from antiphon_server.setup.registry import choose_engine
from antiphon_server.tools import event_names as names
from antiphon_server.tools.cli.common import CommandError, read_speech
from antiphon_server.tools.cli.target import reach
from antiphon_server.tools.doctor_mcp import examine_tools
from antiphon_server.tools.word_errors import count_errors, word_error_rate

_RATE_HZ = 24_000
_MANUAL_TURNS = {"type": "transcription", "audio": {"input": {"turn_detection": None}}}
_CLIP_DEADLINE_S = 300


class _KnownClip(NamedTuple):
    name: str
    text: str
    pcm: bytes


def diagnose(config: Config, clips_folder: Path | None) -> Iterator[Finding]:
    clips = _read_clips(clips_folder) if clips_folder else []
    engine, reason = choose_engine(config)
    yield Finding("ok", "engine", f"{engine}, because {reason}")
    if clips:
        yield from _check_words(dataclasses.replace(config, transcribe_only=True), clips)
    else:
        yield attempt("port", lambda: _check_port(config))
        yield from examine_agents(config)
        yield from examine_tools(config)
        yield from examine(config)


def _check_port(config: Config) -> str:
    with listen(config):
        return f"{config.host} port {config.port} is free"


def _read_clips(folder: Path) -> list[_KnownClip]:
    manifest = folder / "manifest.json"
    try:
        texts = json.loads(manifest.read_bytes())
    except ValueError:
        texts = None
    if not (texts and isinstance(texts, dict) and all(isinstance(t, str) for t in texts.values())):
        example = '{"one.wav": "Good morning."}'
        raise CommandError(f"{manifest} must give the words of each clip, as in {example}.")
    return [
        _KnownClip(name, text, read_speech(folder / name, _RATE_HZ).tobytes())
        for name, text in texts.items()
    ]


def _check_words(config: Config, clips: Sequence[_KnownClip]) -> Iterator[Finding]:
    try:
        heard = asyncio.run(_say_all(config, clips))
    except (StartupError, ClientError) as error:
        yield Finding("FAULT", "words", f"None could be compared. {error}")
        # The other checks only foretell a start, so they are of use once a real one has failed.
        yield from examine(config)
        return
    for clip, text in zip(clips, heard, strict=True):
        yield Finding("note", "said", f"{clip.text} ({clip.name})")
        yield Finding("wrong" if count_errors(clip.text, text) else "ok", "heard", text)
    rate = word_error_rate([clip.text for clip in clips], heard)
    yield Finding("FAULT" if rate else "ok", "words", f"The word error rate is {rate:.1%}.")


async def _say_all(config: Config, clips: Sequence[_KnownClip]) -> list[str]:
    async with (
        reach(config) as target,
        connect(target.url, api_key=target.api_key, settings=_MANUAL_TURNS) as session,
    ):
        return [await _say(session, clip) for clip in clips]


async def _say(session: Session, clip: _KnownClip) -> str:
    try:
        async with asyncio.timeout(_CLIP_DEADLINE_S):
            await session.stream(clip.pcm)
            await session.commit()
            while (event := await anext(session))["type"] != names.TRANSCRIPT_DONE:
                if event["type"] in (names.TRANSCRIPT_FAILED, "error"):
                    raise ClientError("clip_failed", f"{clip.name}: {error_in(event)}")
            return " ".join(event["transcript"].split())
    except TimeoutError:
        message = f"{clip.name} had no transcript after {_CLIP_DEADLINE_S} s."
        raise ClientError("timeout", message) from None
