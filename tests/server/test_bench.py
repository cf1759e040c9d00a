import json
import sys

import pytest
import soundfile

from antiphon_server.tools.bench import levels
from antiphon_server.tools.bench.caller import Timings, Workload
from antiphon_server.tools.bench.openai_caller import OpenAiCaller
from antiphon_server.tools.bench.report import Report, verdict
from tests.support.server import COMPLETED, server_process
from tests.support.sim_speech import silence

STEP_MS = 20
# The simulator cannot give a final transcript sooner than this after a commit.
FLUSH_MS = 17 * STEP_MS


@pytest.fixture(scope="module")
def url():
    options = json.dumps({"step_ms": STEP_MS})
    with server_process(
        "--engine", "sim", "--sim-options", options, "--max-sessions", "3"
    ) as server:
        yield server.url


@pytest.fixture
def bench(antiphon, url, tmp_path):
    def run(*flags):
        saved = tmp_path / "run.json"
        ran = antiphon("bench", "--url", url, "--seconds", 1.5, "--json", saved, *flags)
        return ran, json.loads(saved.read_text())

    return run


@pytest.mark.long
@pytest.mark.parametrize("dialect", ["openai", "vllm"])
def test_it_stops_at_the_level_that_is_refused(bench, antiphon, tmp_path, monkeypatch, dialect):
    monkeypatch.setattr(levels, "STREAMS_PER_PROCESS", 3)
    flags = ("--dialect", dialect, "--limit-ms", 15_000, "--plot", tmp_path / "a.png")
    ran, saved = bench("--streams", 8, 5, 2, *flags)
    assert saved["dialect"] == dialect
    held, refused = saved["levels"]
    assert (held["streams"], held["holds"], held["failed_streams"]) == (2, True, 0)
    assert held["turns"] >= 2 and held["transcript_ms"]["p50"] >= FLUSH_MS
    assert (refused["streams"], refused["holds"], refused["failed_streams"]) == (5, False, 2)
    assert saved["capacity_streams"] == 2 and ran.code == 0
    assert "The server is full" in ran.out and "Capacity: 2 streams" in ran.out
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")

    again = antiphon("bench", "--from-json", tmp_path / "run.json", "--plot", tmp_path / "b.svg")
    assert again.out.endswith(ran.out)
    assert "run, p95" in (tmp_path / "b.svg").read_text()


@pytest.mark.parametrize("flags", [(), ("--server-vad",)])
def test_voice_to_voice(bench, flags):
    ran, saved = bench("--streams", 1, "--replies", *flags)
    [level] = saved["levels"]
    assert level["failed_streams"] == 0, ran.out
    assert level["first_audio_ms"]["p50"] > 0 and level["transcript_ms"]["p50"] > 0
    assert level["first_audio_ms"]["max"] >= level["transcript_ms"]["p50"]
    assert saved["silence_wait_ms"] == (500 if flags else 0)
    assert ("silence wait (not counted)" in ran.out) == bool(flags)


@pytest.mark.parametrize(("audio_end_ms", "waited_ms"), [(2000, 150), (2016, 70)])
def test_the_clock_starts_when_the_chunk_that_ends_the_wait_is_due(audio_end_ms, waited_ms):
    timings = Timings()
    caller = OpenAiCaller(
        None, Workload("", None, b"", 30, server_vad=True, replies=True), timings, None
    )
    began_s = caller._first_chunk_s
    stopped = {"type": "input_audio_buffer.speech_stopped", "audio_end_ms": audio_end_ms}
    caller._note(stopped | {"item_id": "a"}, began_s + 2.1)
    caller._note({"type": COMPLETED, "item_id": "a"}, began_s + 2.15)
    for after_s in (2.25, 3):
        caller._note({"type": "response.output_audio.delta"}, began_s + after_s)
    assert timings.transcript_ms == pytest.approx([waited_ms])
    assert timings.first_audio_ms == pytest.approx([waited_ms + 100])


def test_audio_with_no_speech_measures_nothing(bench, tmp_path):
    soundfile.write(tmp_path / "hush.wav", silence(0.01), 16000)
    ran, saved = bench("--streams", 1, "--server-vad", "--audio", tmp_path / "hush.wav")
    assert ran.code == 1 and "no speech" in ran.out and saved["capacity_streams"] == 0


def test_capacity_is_the_last_level_before_one_fails():
    report = Report(
        turn_detection="manual", silence_wait_ms=0, replies=False, seconds=1, limit_ms=500
    )
    for streams, slow_ms in ((1, 100), (2, 500), (4, 900), (8, 100)):
        level = report.add([Timings([10.0] * 9 + [slow_ms] * 2)] * streams)
        assert (level.transcript_ms.p50, level.transcript_ms.p95) == (10, slow_ms)
        assert not report.is_overloaded(level)
    assert verdict(report) == "Capacity: 2 streams within p95 500 ms."
    assert report.is_overloaded(report.add([Timings([1001.0])]))


def test_a_plot_without_matplotlib_is_refused_before_the_run(antiphon, url, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    ran = antiphon("bench", "--url", url, "--plot", tmp_path / "a.png")
    assert (ran.code, ran.out) == (1, "") and "`plot` extra" in ran.err


def test_a_run_saved_before_there_were_dialects_opens(antiphon, tmp_path):
    report = Report(
        turn_detection="manual", silence_wait_ms=0, replies=False, seconds=1, limit_ms=500
    )
    report.add([Timings([10.0])])
    (tmp_path / "old.json").write_text(report.model_dump_json(exclude={"dialect"}))
    ran = antiphon("bench", "--from-json", tmp_path / "old.json")
    assert ran.code == 0 and "at least 1 stream" in ran.out
