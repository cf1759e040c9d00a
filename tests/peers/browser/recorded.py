"""Calls for the Calls view to show. Run as a program, it times the opening of an hour-long one:

.venv/bin/python -m tests.peers.browser.recorded
"""

import asyncio
import contextlib
import statistics
import tempfile

from tests.peers.browser.driver import chromium, visiting
from tests.support.polling import until
from tests.support.server import DEADLINE_S, INSTANT, server_process
from tests.support.sim_speech import silence, speech, words

HOUR_S = 3600
_RATE_HZ = 8000
_RUNS = 5
# From a change of address to the first frame that has both the words and the waveforms.
_TIME_TO_OPEN = """async (id) => {
    const frame = () => new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)));
    location.hash = "calls";
    await frame();
    const startMs = performance.now();
    location.hash = `calls/${id}`;
    const peaks = document.getElementById("caller-peaks");
    while (!document.querySelector(".word") || !peaks.getAttribute("d")) await frame();
    await frame();
    return performance.now() - startMs;
}"""


async def finished_record(server, call_id, headers=None):
    async def record():
        found = (await server.request("GET", f"/v1/calls/{call_id}", headers=headers)).json()
        return found.get("status") == "complete" and found

    return await until(record, DEADLINE_S)


@contextlib.asynccontextmanager
async def recorded_call(server, **options):
    """A caller who commits its own turns. Afterwards, its `record` is the finished record."""
    async with server.connect(turn_detection=None, **options) as caller:
        yield caller
    call_id = caller.all("session.created")[0]["session"]["id"]
    caller.record = await finished_record(server, call_id, options.get("headers"))


async def hour_long_call(server, *, turns, words_a_turn):
    """Its audio is sent as fast as the server takes it. Returns its record."""
    async with recorded_call(server, rate_hz=_RATE_HZ, check=False) as caller:
        for turn in range(turns):
            said = speech(words(words_a_turn, turn), _RATE_HZ)
            await caller.say(silence(HOUR_S / turns - len(said) / _RATE_HZ, _RATE_HZ), 1 << 18)
            await caller.send("input_audio_buffer.clear")
            await caller.transcribe(said)
            await caller.respond()
            del caller.events[1:]
    return caller.record


async def main():
    with (
        tempfile.TemporaryDirectory() as folder,
        server_process("--engine", "sim", "--record", folder, *INSTANT) as server,
    ):
        record = await hour_long_call(server, turns=360, words_a_turn=12)
        async with chromium() as browser, visiting(browser, server.url) as visitor:
            times_ms = [
                await visitor.page.evaluate(_TIME_TO_OPEN, record["id"]) for _ in range(_RUNS)
            ]
            word_count = await visitor.page.locator(".word").count()
    minutes, median_ms = record["duration_ms"] / 60_000, statistics.median(times_ms)
    print(f"{minutes:.0f} minutes, {record['turn_count']} turns, {word_count} words")
    print(f"Opened in {median_ms:.0f} ms (median of {_RUNS}), and {max(times_ms):.0f} ms at most")


if __name__ == "__main__":
    asyncio.run(main())
