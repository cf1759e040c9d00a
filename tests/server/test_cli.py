import asyncio
import fcntl
import json
import os
import pty
import re
import signal
import socket
import subprocess
import sys
import termios
import threading
import tomllib
from pathlib import Path

import numpy as np
import pytest
import soundfile

from antiphon_engine.audio.pcm import join
from antiphon_server.session.inputs import Drain
from antiphon_server.tools.cli import transcription
from antiphon_server.tools.cli.remote_runner import RemoteRunner
from tests.support.audio_forms import FORMS
from tests.support.command import ANTIPHON, FAST_SIM, child
from tests.support.paths import FIXTURES, ROOT
from tests.support.polling import until
from tests.support.server import serving
from tests.support.sim_speech import silence, speech, words
from tests.support.uploads import CALL, CALL_TURNS, file_of

COMMANDS = ("serve", "transcribe", "talk", "replay", "bench", "doctor")
CAPITAL = FIXTURES / "capital.wav"
TWO_SENTENCES = join([silence(1), speech(words(5)), silence(2), speech(words(4, 5))])


@pytest.fixture
def recording(tmp_path):
    path = tmp_path / "two sentences.wav"
    soundfile.write(path, TWO_SENTENCES, 16000)
    return path


def allow_ctrl_c():
    """A shell's background jobs inherit a SIGINT that is ignored."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def test_help_imports_only_the_standard_library():
    program = f"""
import contextlib, sys
before = set(sys.modules)
from antiphon_server.tools.cli import main
for command in {COMMANDS}:
    with contextlib.suppress(SystemExit):
        main([command, "--help"])
loaded = {{name.partition(".")[0] for name in set(sys.modules) - before}}
print(sorted(loaded - sys.stdlib_module_names), "asyncio" in loaded)
"""
    out = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout
    assert out.count("usage: antiphon") == len(COMMANDS)
    assert out.splitlines()[-1] == "['antiphon_engine', 'antiphon_server'] False"


def test_version_and_no_command(antiphon):
    release = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert antiphon("--version") == (0, f"antiphon {release}\n", "")
    ran = antiphon()
    assert ran.code == 2 and all(command in ran.out for command in COMMANDS)


def test_a_private_server_prints_the_transcript_alone(recording):
    ran = child("transcribe", "-", *FAST_SIM, input=recording.read_bytes())
    assert (ran.code, ran.out) == (0, f"{words(9)}\n")
    assert "simulator" in ran.err


def test_formats(antiphon, sim_url, recording, tmp_path):
    whole = json.loads(antiphon("transcribe", recording, "--url", sim_url, "-f", "JSON").out)
    assert (whole["text"], whole["duration"]) == (words(9), 6.6)
    first, second = whole["segments"]
    assert (first["text"], second["text"]) == (words(5), words(4, 5))
    times = [first["start"], first["end"], second["start"], second["end"]]
    assert times == pytest.approx([1, 3, 5, 6.6], abs=0.4)
    assert [word["word"] for word in whole["words"]] == words(9).split()
    assert whole["words"][5]["end"] == pytest.approx(5.4, abs=0.15)

    assert antiphon("transcribe", recording, "--url", sim_url, "-o", tmp_path / "a.SRT").out == ""
    cue = r"\d\n00:00:0\d,\d{3} --> 00:00:0\d,\d{3}\n(.*)\n\n"
    assert re.findall(cue, (tmp_path / "a.SRT").read_text()) == [words(5), words(4, 5)]
    vtt = antiphon("transcribe", recording, "--url", sim_url, "-f", "vtt").out
    assert vtt.startswith("WEBVTT\n\n00:00:00.") and words(4, 5) in vtt


@pytest.mark.parametrize("form", ["wav_24_bit_stereo", "wav_mu_law", "mp3", "webm"])
def test_another_form_of_the_file_gives_the_same_words(antiphon, sim_url, tmp_path, form):
    (tmp_path / "misnamed.TXT").write_bytes(FORMS[form](TWO_SENTENCES))
    assert (
        antiphon("transcribe", tmp_path / "misnamed.TXT", "--url", sim_url).out == f"{words(9)}\n"
    )


def test_quiet_speech_is_kept_and_silence_is_named(antiphon, sim_url, recording, tmp_path):
    soundfile.write(recording, join([speech(words(4)) // 200, silence(7)]), 16000)
    assert antiphon("transcribe", recording, "--url", sim_url).out == f"{words(4)}\n"
    soundfile.write(recording, silence(1), 16000)
    ran = antiphon("transcribe", recording, "--url", sim_url)
    assert ran == (0, "\n", "antiphon: no speech was found.\n")
    ran = antiphon("talk", recording, "-o", tmp_path / "reply.wav", "--url", sim_url)
    assert ran.code == 1 and "no speech" in ran.err and not (tmp_path / "reply.wav").exists()


def test_a_failed_turn_keeps_the_text_before_it(antiphon, recording):
    soundfile.write(recording, join([speech(words(3)), silence(2), speech(words(12))]), 16000)
    options = {"step_ms": 0, "fault": "stall", "fault_after_s": 3, "deadline_s": 1}
    ran = antiphon("transcribe", recording, "--engine", "sim", "--sim-options", json.dumps(options))
    assert ran.code == 1 and ran.out.startswith(words(3))
    assert re.search(r"incomplete\. The speech at \d\.\d s was not transcribed", ran.err)


async def test_a_server_that_is_shutting_down_does_not_pass_for_a_whole_transcript(
    antiphon, recording, monkeypatch
):
    async with serving(*FAST_SIM) as server:

        def runner_of_a_server_that_starts_no_turns(session):
            [held] = server.service._sessions.values()
            held._session.receive(Drain(), 0)
            return RemoteRunner(session)

        monkeypatch.setattr(transcription, "RemoteRunner", runner_of_a_server_that_starts_no_turns)
        ran = await asyncio.to_thread(antiphon, "transcribe", recording, "--url", server.url)
    assert ran.code == 1 and "incomplete. The server is shutting down." in ran.err


def test_a_file_that_ends_soon_after_its_last_turn_is_whole(antiphon, sim_url, recording):
    soundfile.write(recording, join([speech(words(3)), silence(1.5)]), 16000)
    assert antiphon("transcribe", recording, "--url", sim_url) == (0, f"{words(3)}\n", "")


def test_several_files_and_a_bad_one_among_them(antiphon, sim_url, recording, tmp_path):
    other, folder = tmp_path / "other.flac", tmp_path / "out"
    soundfile.write(other, speech(words(2)), 16000)
    ran = antiphon("transcribe", recording, "absent.wav", other, "--url", sim_url)
    assert (ran.code, ran.out) == (1, f"{recording}: {words(9)}\n{other}: {words(2)}\n")
    assert ran.err.startswith("antiphon: absent.wav: ")

    argv = ("transcribe", recording, other, "--url", sim_url)
    results = [json.loads(line) for line in antiphon(*argv, "-f", "json").out.splitlines()]
    assert [(r["file"], r["text"]) for r in results] == [
        (str(recording), words(9)),
        (str(other), words(2)),
    ]
    assert antiphon(*argv, "-f", "srt", "--output-dir", folder) == (0, "", "")
    assert words(5) in (folder / "two sentences.srt").read_text()
    assert words(2) in (folder / "other.srt").read_text()


def test_files_of_one_name_and_folders_get_a_result_each(antiphon, sim_url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = "calls/mon/call.wav", "calls/tue/call.wav", "calls/tue/call.FLAC"
    for index, path in enumerate(map(Path, names)):
        path.parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(path, speech(words(3, index)), 16000)
    Path("calls/notes.pdf").touch()

    def results(folder):
        return {str(p.relative_to(folder)): p.read_text() for p in Path(folder).rglob("*.txt")}

    assert antiphon("transcribe", *names[:2], "--output-dir", "a", "--url", sim_url).code == 0
    assert results("a") == {"mon/call.txt": f"{words(3)}\n", "tue/call.txt": f"{words(3, 1)}\n"}
    ran = antiphon("transcribe", "calls", "--output-dir", "b", "--url", sim_url)
    assert ran.code == 0 and "calls/notes.pdf" in ran.err
    assert sorted(results("b")) == ["mon/call.txt", "tue/call.FLAC.txt", "tue/call.wav.txt"]


def test_a_second_run_overwrites_nothing_unasked(antiphon, sim_url, recording, tmp_path):
    soundfile.write(new := tmp_path / "new.wav", speech(words(2)), 16000)
    (kept := recording.with_suffix(".txt")).write_text("corrected")
    argv = ("transcribe", tmp_path, "--output-dir", tmp_path, "--url", sim_url)
    ran = antiphon(*argv)
    assert (ran.code, kept.read_text()) == (1, "corrected") and "--overwrite" in ran.err
    assert new.with_suffix(".txt").read_text() == f"{words(2)}\n"
    assert antiphon(*argv, "--overwrite") == (0, "", "")
    assert kept.read_text() == f"{words(9)}\n"


@pytest.mark.parametrize("piped", [False, True])
def test_a_call_is_transcribed_by_channel(antiphon, sim_url, tmp_path, piped):
    path = tmp_path / "call"
    if piped:
        os.mkfifo(path)
        threading.Thread(target=path.write_bytes, args=[file_of(CALL)], daemon=True).start()
    else:
        path.write_bytes(file_of(CALL))
    whole = json.loads(antiphon("transcribe", path, "-f", "json", "--url", sim_url).out)
    assert whole["text"] == " ".join(CALL_TURNS)
    assert [segment["channel"] for segment in whole["segments"]] == [1, 0, 1]
    assert [s["start"] for s in whole["segments"]] == pytest.approx([2.4, 4, 6], abs=0.35)


def test_raw_samples_from_a_named_pipe(antiphon, sim_url, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    data = speech(words(4), 44_100).tobytes()
    threading.Thread(target=pipe.write_bytes, args=[data], daemon=True).start()
    ran = antiphon("transcribe", pipe, "--raw-rate", 44_100, "--url", sim_url)
    assert ran == (0, f"{words(4)}\n", "")


def test_a_pipe_is_transcribed_live_and_ctrl_c_keeps_all_that_was_heard(sim_url):
    data = FORMS["wav_streamed_length_max"](
        join([speech(words(3)), silence(2), speech(words(2, 3))])
    )
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [*ANTIPHON, "transcribe", "-", "--url", sim_url]
    with subprocess.Popen(command, **pipes, preexec_fn=allow_ctrl_c) as process:
        process.stdin.write(data)
        process.stdin.flush()
        assert process.stdout.read(len(words(3))).decode() == words(3)

        async def all_read():
            return not any(fcntl.ioctl(process.stdin, termios.FIONREAD, bytes(4)))

        asyncio.run(until(all_read, 90))
        process.send_signal(signal.SIGINT)
        assert process.stdout.read().decode() == f" {words(2, 3)}\n"
        assert (process.wait(), process.stderr.read()) == (130, b"antiphon: interrupted\n")


def test_talk(antiphon, sim_url, recording, tmp_path):
    reply = tmp_path / "reply.wav"
    ran = antiphon("talk", recording, "-o", reply, "--url", sim_url)
    assert ran == (0, f"You: {words(9)}\nReply: You said: {words(9)}.\n", "")
    samples, rate_hz = soundfile.read(reply)
    assert len(samples) / rate_hz == pytest.approx(11 * 0.2) and np.abs(samples).max() > 0.1

    flags = ("--instructions", "sim:words=9", "--max-output-tokens", 3)
    ran = antiphon("talk", recording, "-o", reply, *FAST_SIM, *flags)
    assert ran.code == 0 and "stopped at the limit" in ran.err
    assert soundfile.info(reply).duration == pytest.approx(3 * 0.2)

    ran = antiphon("talk", recording, "-o", reply, "--url", sim_url, "--instructions", "sim:fail")
    assert ran.code == 1 and "told to fail" in ran.err


@pytest.mark.parametrize(
    ("argv", "cause"),
    [
        ("transcribe absent.wav", "absent.wav: The file cannot be read: No such file"),
        ("transcribe none", "holds no files that are named as audio"),
        ("transcribe empty.wav", "The file is empty"),
        ("transcribe notes.wav", "is not audio"),
        ("transcribe cut.wav", "cut short"),
        ("transcribe good.wav -o .", "it is a folder"),
        ("transcribe good.wav -o absent/a.txt", "there is no folder absent"),
        ("transcribe good.wav -o ./good.wav", "it is also the input"),
        ("transcribe good.wav cut.wav -o a.txt", "Give --output-dir"),
        ("transcribe good.wav --output-dir cut.wav", "Cannot make cut.wav"),
        ("transcribe good.wav --raw-rate 16", "sample rate of 16 Hz"),
        ("transcribe good.wav -o /dev/full --url URL", "No space left"),
        ("transcribe good.wav --url CLOSED", "connection refused"),
        ("transcribe good.wav --url ftp://127.0.0.1", "is not a URL"),
        ("transcribe good.wav --url URL --engine sim", "--engine sets up a private server"),
        ("transcribe good.wav --port 8001", "Name a running server with --url"),
        ("transcribe good.wav --engine local --model ./absent", "is not a folder"),
        ("talk good.wav -o good.wav", "it is also the input"),
        ("talk good.wav -o reply.mp3", "must end in .wav"),
        ("talk good.wav -o reply.wav --url CLOSED", "connection refused"),
        ("replay .", "holds no .yaml files"),
        ("bench --url CLOSED", "connection refused"),
        ("bench --url CLOSED --dialect vllm", "Is the server running?"),
        ("bench --url URL --dialect vllm --replies", "has neither"),
        ("bench --url URL --dialect vllm --conversations", "has no replies"),
        ("bench --url URL --seconds 5 --ramp-seconds 6", "cannot be longer"),
        ("bench --url URL --audio notes.wav", "is not audio"),
        ("bench --url URL --plot plot.gif", "must end in .png"),
        ("bench --from-json notes.wav", "was not saved by"),
    ],
)
def test_a_mistake_gets_one_line(antiphon, sim_url, tmp_path, monkeypatch, argv, cause):
    monkeypatch.chdir(tmp_path)
    good = CAPITAL.read_bytes()
    (tmp_path / "none").mkdir()
    for name, data in {"good": good, "cut": good[:9000], "empty": b"", "notes": b"Hello"}.items():
        (tmp_path / f"{name}.wav").write_bytes(data)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        urls = {"URL": sim_url, "CLOSED": f"127.0.0.1:{unused.getsockname()[1]}"}
        ran = antiphon(*(urls.get(word, word) for word in argv.split()))
    assert (ran.code, ran.out) == (1, "")
    assert cause in ran.err and len(ran.err.splitlines()) == 1
    assert (tmp_path / "good.wav").read_bytes() == good


def test_text_in_another_encoding_is_a_usage_error(antiphon):
    ran = antiphon("transcribe", CAPITAL, "--prompt", os.fsdecode(b"caf\xe9"))
    assert ran.code == 2 and "--prompt: this is not text" in ran.err


async def test_the_key_comes_from_a_flag_or_the_environment(antiphon, recording, monkeypatch):
    async with serving(*FAST_SIM, "--api-key", "right") as server:
        argv = ("transcribe", recording, "--url", server.url)
        ran = await asyncio.to_thread(antiphon, *argv, "--api-key", "wrong")
        assert ran.code == 1 and "refused the API key. Give it with --api-key" in ran.err
        monkeypatch.setenv("ANTIPHON_API_KEY", "right")
        assert (await asyncio.to_thread(antiphon, *argv)).out == f"{words(9)}\n"


def test_a_closed_pipe_ends_quietly(sim_url):
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "wb") as pipe:
        assert child("transcribe", CAPITAL, "--url", sim_url, stdout=pipe) == (141, "", "")


@pytest.mark.long
def test_a_long_file_shows_progress_and_ctrl_c_keeps_the_text_so_far(recording):
    soundfile.write(recording, join([speech(words(3)), silence(1)] * 300), 16000)
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 100))
    command = [*ANTIPHON, "transcribe", recording, "--engine", "sim", "-f", "json"]
    options = {"stdout": subprocess.PIPE, "stderr": theirs, "preexec_fn": allow_ctrl_c}
    with subprocess.Popen(command, **options) as process:
        os.close(theirs)
        shown = b""
        while not re.search(rb"[1-9]\d*/660 s of audio", shown):
            shown += os.read(ours, 4096)
        process.send_signal(signal.SIGINT)
        so_far = json.load(process.stdout)
        assert so_far["text"].startswith(words(3)) and process.wait() == 130
        assert " ".join(segment["text"] for segment in so_far["segments"]) == so_far["text"]
    while not shown.endswith(b"antiphon: interrupted\r\n"):
        shown += os.read(ours, 4096)
    os.close(ours)
    assert b"Traceback" not in shown
