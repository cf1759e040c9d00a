"""`antiphon serve --engine voxtral` as a process, with real vLLM killed under it."""

import asyncio
import json
import os
import signal
from pathlib import Path

import psutil
import pytest

from antiphon_engine.contract.errors import StartupError
from tests.support.polling import until, until_gone
from tests.support.server import COMPLETED, DELTA, FAILED, fixture, server_process
from tests.support.voxtral_peer import (
    CPU_ENV,
    DEADLINE_S,
    VLLM_ARGS,
    built_in,
    python,
    tiny_checkpoint,
)

STORY = fixture("story.wav")


def voxtral_server(*more_flags):
    flags = ["--engine", "voxtral", "--transcribe-only", "--model", tiny_checkpoint()]
    flags += ["--max-model-len", "256", "--vllm-args", json.dumps(VLLM_ARGS)]
    return server_process(*flags, *more_flags, python=python(), env=CPU_ENV)


def family_of(server):
    return psutil.Process(server.process.pid).children(recursive=True)


def shared_memory_of(processes):
    """What would outlive them: the kernel frees a segment that has no name."""
    maps = "".join(Path(f"/proc/{process.pid}/maps").read_text() for process in processes)
    mapped = {line.split(maxsplit=5)[5] for line in maps.splitlines() if " /dev/shm/" in line}
    return {name for name in mapped if not name.endswith("(deleted)")}


async def health(server):
    return (await server.request("GET", "/health")).status_code


async def say_half(caller):
    caller.events.clear()
    await caller.say(STORY[: len(STORY) // 2])
    await caller.until(DELTA)


async def say_the_rest(caller):
    await caller.say(STORY[len(STORY) // 2 :])
    await caller.send("input_audio_buffer.commit")


@pytest.mark.timeout(1500)
async def test_kills_of_the_engine_and_the_server_lose_no_word_and_leave_nothing():
    with voxtral_server() as server:
        async with server.connect(turn_detection=None, intent="transcription") as caller:
            expected = await caller.transcribe(STORY)
            await say_half(caller)
            (host,) = family_of(server)
            host.kill()

            async def unavailable():
                return await health(server) == 503

            await until(unavailable, DEADLINE_S)
            await say_the_rest(caller)
            final = await caller.until(COMPLETED, FAILED, deadline_s=DEADLINE_S)
            assert final.get("transcript") == expected, final
            assert "".join(event["delta"] for event in caller.all(DELTA)) == expected
        assert await health(server) == 200
        assert await server.metric("antiphon_engine_restarts_total") == 1

        family = family_of(server)
        assert family and not shared_memory_of([server.process, *family])
        server.process.kill()
        await until_gone(family, DEADLINE_S)

    with voxtral_server("--workers", "2") as server:
        async with server.connect(turn_detection=None, intent="transcription") as caller:
            await say_half(caller)
            await say_the_rest(caller)
            await caller.until("input_audio_buffer.committed")
            family = family_of(server)
            # As a service manager does it: every process at once.
            for process in (*family, server.process):
                os.kill(process.pid, signal.SIGTERM)
            assert (await caller.until(COMPLETED, FAILED)).get("transcript") == expected
        assert await asyncio.to_thread(server.process.wait, DEADLINE_S) == 0
        assert not any(process.is_running() for process in family)


@pytest.mark.parametrize(
    ("vllm_args", "message"),
    [
        ({"kv_cache_memory_bytes": 1 << 20}, "Too little GPU memory.*--max-model-len"),
        ({"tensor_parallel_size": 2}, "cannot change tensor_parallel_size.*--vllm-url"),
    ],
)
async def test_a_start_that_cannot_work_says_why_in_one_line(vllm_args, message):
    with pytest.raises(StartupError, match=message) as raised:
        async with built_in(256, **vllm_args):
            pass
    assert "\n" not in str(raised.value)
