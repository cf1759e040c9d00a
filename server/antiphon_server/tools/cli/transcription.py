"""The work of `antiphon transcribe`: plays each input to a server, and writes out the result."""

import asyncio
import contextlib
import io
import json
import os
import select
import sys
from collections.abc import Callable, Coroutine, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, cast

from tqdm import tqdm

from antiphon_server.client import ClientError, connect
from antiphon_server.session.errors import Refused
from antiphon_server.session.settings import Transcription
from antiphon_server.setup.config import Config
from antiphon_server.tools.cli.common import CommandError, printable, tell, write_file
from antiphon_server.tools.cli.remote_runner import RemoteRunner
from antiphon_server.tools.cli.target import Target, reach
from antiphon_server.transports.common.parsing import validate
from antiphon_server.transports.uploads import decoding
from antiphon_server.transports.uploads.formats import segment_json, summary_json, words_json
from antiphon_server.transports.uploads.merging import MergedTranscript
from antiphon_server.transports.uploads.recording import Recording
from antiphon_server.transports.uploads.subtitles import to_srt, to_vtt
from antiphon_server.transports.uploads.timeline import session_settings

_BAR = "{percentage:3.0f}%|{bar}| {n:.0f}/{total:.0f} s of audio [{elapsed}<{remaining}]"
_BAR_DELAY_S = 2
_LAST_WORDS_S = 10
_STOP_CHECK_S = 0.1


@dataclass(frozen=True, slots=True)
class Job:
    source: Path
    output: Path | None
    text_format: str
    raw_rate_hz: int | None = None
    is_one_of_several: bool = False


class _Pipe(io.RawIOBase):
    """Gives what has arrived, and can be made to end while a thread waits on it."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self.stopped = False

    def stop(self) -> None:
        self.stopped = True

    def read(self, size: int = -1) -> bytes:
        while not self.stopped:
            if not size or select.select([self._descriptor], [], [], _STOP_CHECK_S)[0]:
                return os.read(self._descriptor, size)
        return b""


class _Writer:
    """Writes plain text as it comes, and the other formats at the end."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._begun = False
        self._is_terminal = job.output is None and sys.stdout.isatty()
        self.shows_progress = self._is_terminal and job.text_format == "text"

    def add_text(self, text: str) -> None:
        job = self._job
        if text and job.text_format == "text":
            named = job.is_one_of_several and job.output is None and not self._begun
            self._write(f"{job.source}: {text}" if named else text)

    def finish(self, transcript: MergedTranscript) -> None:
        segments = transcript.segments()
        match self._job.text_format:
            case "srt":
                self._write(to_srt(segments))
            case "vtt":
                self._write(to_vtt(segments))
            case "json":
                whole = {
                    "file": str(self._job.source),
                    **summary_json(transcript),
                    "language": next(iter(transcript.languages), None),
                    "duration": round(transcript.duration_s, 3),
                    "segments": [segment_json(segment) for segment in segments],
                    "words": words_json(segments),
                }
                shared = self._job.is_one_of_several and self._job.output is None
                self._write(
                    json.dumps(whole, ensure_ascii=False, indent=None if shared else 2) + "\n"
                )
            case _:
                self.add_text("\n")

    def _write(self, text: str) -> None:
        data = (printable(text) if self._is_terminal else text).encode(errors="backslashreplace")
        path, mode, self._begun = self._job.output, "ab" if self._begun else "wb", True
        if path is None:
            sys.stdout.buffer.write(data)
            sys.stdout.flush()
        else:
            write_file(path, data, mode)


async def transcribe_all(
    choice: Target | Config, jobs: Sequence[Job], hints: Mapping[str, object]
) -> bool:
    """Whether every transcript is whole. One that is not is named, and the rest go on."""
    try:
        checked_hints = validate(Transcription, hints)
    except Refused as refusal:
        raise CommandError(refusal.message) from None
    target: Target | None = None
    all_whole = True
    async with contextlib.AsyncExitStack() as server:
        for job in jobs:
            try:
                with _opened(job.source) as file:
                    survey = None
                    if file.seekable():
                        survey = await decoding.survey(file, raw_rate_hz=job.raw_rate_hz)
                    # Only now, so that a bad file does not wait for a model to load.
                    target = target or await server.enter_async_context(reach(choice))
                    await _transcribe(target, job, file, survey, checked_hints)
            except Refused as refusal:
                all_whole = False
                tell(f"antiphon: {job.source}: {refusal.message}")
    return all_whole


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[BinaryIO]:
    with contextlib.ExitStack() as opened:
        try:
            file = sys.stdin.buffer if str(path) == "-" else opened.enter_context(_open(path))
        except OSError as error:
            raise Refused("invalid_audio", f"The file cannot be read: {error.strerror}.") from None
        yield file if file.seekable() else cast(BinaryIO, _Pipe(file.fileno()))


def _open(path: Path) -> BinaryIO:
    """Open a file or a pipe, without waiting for a named pipe's writer."""
    return open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK))


async def _transcribe(
    target: Target, job: Job, file: BinaryIO, survey: decoding.Survey | None, hints: Transcription
) -> None:
    """Transcribe one input.

    Writes the text so far however it ends. Raises `Refused` if that is not all of it.
    """
    update = session_settings(hints).model_dump(include={"type": True, "audio": {"input"}})
    transcript, writer = MergedTranscript(), _Writer(job)
    stop = file.stop if isinstance(file, _Pipe) else None
    total_s = survey.duration_s if survey else None
    no_bar = True if total_s is None or writer.shows_progress else None
    bar = tqdm(total=total_s, bar_format=_BAR, delay=_BAR_DELAY_S, disable=no_bar, leave=False)

    async def open_runner() -> RemoteRunner:
        socket = connect(target.url, api_key=target.api_key, settings=update)
        runner = RemoteRunner(await sessions.enter_async_context(socket))
        return await sessions.enter_async_context(runner.running())

    def on_progress(text: str) -> None:
        writer.add_text(text)
        bar.update(max(0, transcript.settled_s - bar.n))

    async with contextlib.AsyncExitStack() as sessions:
        try:
            with bar:
                recording = Recording(transcript, await open_runner(), open_runner)
                audio = decoding.decode(file, survey, raw_rate_hz=job.raw_rate_hz, unblock=stop)
                playing = recording.play(audio, on_progress)
                await (_until_interrupted(playing, stop) if stop else playing)
        except (Refused, ClientError, asyncio.CancelledError) as error:
            writer.add_text(transcript.finish())
            if transcript.text:
                writer.finish(transcript)
            if not isinstance(error, asyncio.CancelledError) and transcript.duration_s:
                message = f"the transcript is incomplete. {error.message}"
                raise Refused(error.code, message) from None
            raise
    writer.finish(transcript)
    for warning in transcript.warnings:
        tell(f"antiphon: {job.source}: {warning}")
    if not transcript.text and not transcript.gaps:
        where = f" in {job.source}" if job.is_one_of_several else ""
        tell(f"antiphon: no speech was found{where}.")


async def _until_interrupted(playing: Coroutine[Any, Any, None], stop: Callable[[], None]) -> None:
    """Pass the audio on until Ctrl-C.

    Ctrl-C is how a live pipe usually ends, so what has been heard gets time to become text.
    """
    task = asyncio.create_task(playing)
    try:
        await asyncio.shield(task)
    except asyncio.CancelledError:
        stop()
        with contextlib.suppress(TimeoutError, Refused):
            async with asyncio.timeout(_LAST_WORDS_S):
                await task
        raise
