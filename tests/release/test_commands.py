"""The commands, their flags and variables, and the files that they read and write."""

import json
import re
import shutil
import socket
import subprocess
import sys

import pytest
import soundfile

from tests.release.harness import FILES, KEY, SPEECH, child, facts, flags, variables
from tests.support.paths import FIXTURES

# Each setting's right value, and a wrong one where there is any. URL is a port of the test's own.
SETTINGS = {
    "engine": ("AUTO", "steam"),
    "model": ("some/name", None),
    "max_model_len": (512, 1),
    "max_sessions": (1, 0),
    "vllm_url": ("URL", "nowhere"),
    "vllm_api_key": ("key", " "),
    "vllm_args": ('{"enforce_eager": true}', "[]"),
    "omni_url": ("URL", "nowhere"),
    "transcriber_model": ("some/name", None),
    "sim_options": ("{}", "{"),
    "transcribe_only": ("no", "perhaps"),
    "llm_url": ("URL", "nowhere"),
    "llm_model": ("some/name", None),
    "llm_max_model_len": (2, 1),
    "llm_api_key": ("key", " "),
    "tts_url": ("URL", "nowhere"),
    "tts_model": ("some/name", None),
    "tts_api_key": ("key", " "),
    "api_key": ("key", " "),
    "allow_no_key": ("yes", "perhaps"),
    "allow_origin": ("https://a.example, https://b.example", "nowhere"),
    "allow_host": ("a.example,b.example", None),
    "workers": (1, 0),
    "idle_timeout": (1, 0),
    "resume_grace": (0, -1),
    "drain_timeout": (0, -1),
    "log_level": ("ERROR", "loud"),
    "log_format": ("text", "xml"),
}


@pytest.fixture
def taken_port():
    """A port that is taken, and that refuses connections."""
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


@pytest.fixture
def every_flag(taken_port):
    url = f"http://127.0.0.1:{taken_port}/v1"
    return flags(
        **{name: url if right == "URL" else right for name, (right, _) in SETTINGS.items()}
    )


@pytest.fixture
def target(server, monkeypatch):
    monkeypatch.setenv("ANTIPHON_API_KEY", KEY)
    return "--url", server.url


def test_commands_and_the_flags_in_their_help(antiphon, released):
    seen = set()
    for command in ("serve", "transcribe", "talk", "replay", "bench", "doctor"):
        ran = antiphon(command, "--help")
        assert ran.returncode == 0
        entries = re.findall(r"^  -.*?(?=  |$)", ran.stdout, re.MULTILINE)
        seen |= {f"{command} {flag}" for flag in re.findall(r" (--?[a-z-]+)", " ".join(entries))}
    released("flags", seen)
    assert antiphon().returncode == 2
    assert re.fullmatch(r"antiphon \d\S+\n", antiphon("--version").stdout)


def test_serve_takes_every_flag(every_flag, taken_port):
    ran = child("serve", *every_flag, "--allow-no-key", "--host=127.0.0.1", "--port", taken_port)
    assert ran.returncode == 1 and str(taken_port) in ran.stderr, ran.stderr


@pytest.mark.parametrize(
    "command", ["transcribe -f srt --language en --prompt Hi", "talk -o reply.wav", "replay"]
)
def test_a_private_server_takes_every_flag(antiphon, every_flag, command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ran = antiphon(*command.split(), "absent", *every_flag)
    assert "absent" in ran.stderr and "usage" not in ran.stderr
    assert ran.returncode == (2 if command == "replay" else 1)


@pytest.mark.parametrize("name", ["port", *(n for n in SETTINGS if SETTINGS[n][1] is not None)])
def test_each_variable_is_read(antiphon, monkeypatch, name):
    wrong = SETTINGS[name][1] if name != "port" else 65536
    monkeypatch.setenv(f"ANTIPHON_{name.upper()}", str(wrong))
    ran = antiphon("transcribe", "absent.wav")
    assert ran.returncode == 2
    assert name in ran.stderr.splitlines()[-1].lower().replace("-", "_")


def test_doctor_reads_the_variables_that_take_any_text(tmp_path):
    folders = {name: tmp_path / f"empty-{name}" for name in ("model", "llm_model", "tts_model")}
    for folder in folders.values():
        folder.mkdir()
    # A flag wins over its variable, and an empty variable counts as unset.
    env = variables(**folders, host="localhost", port=0, engine="sim", workers="")
    ran = child("doctor", "--engine", "local", env=env | {"HF_HUB_OFFLINE": "1"})
    assert ran.returncode == 1
    assert all(str(value) in ran.stdout for value in [*folders.values(), "localhost"]), ran


def test_transcribe(antiphon, target, released, tmp_path):
    result = json.loads(antiphon("transcribe", SPEECH, "--format", "json", *target).stdout)
    assert antiphon("transcribe", SPEECH, *target).stdout == result["text"] + "\n" != "\n"
    for name, start in {"out.srt": "1\n00:00:00,", "out.vtt": "WEBVTT\n"}.items():
        assert antiphon("transcribe", SPEECH, "--output", tmp_path / name, *target).returncode == 0
        assert (tmp_path / name).read_text().startswith(start)
    released("transcribe", facts("json", result))


def test_talk(antiphon, target, tmp_path):
    options = flags(instructions="sim:words=9", voice="marin", max_output_tokens=5)
    ran = antiphon("talk", SPEECH, "-o", tmp_path / "reply.wav", *options, *target)
    assert ran.returncode == 0 and re.fullmatch(r"You: .+\nReply:( \S+){5}\n", ran.stdout)
    reply = soundfile.info(tmp_path / "reply.wav")
    assert (reply.samplerate, reply.channels, reply.duration) == (24_000, 1, 1)


def test_version_1_scenarios_still_play(antiphon, target, tmp_path):
    shutil.copytree(FILES / "scenarios", tmp_path / "scenarios")
    for speech in FIXTURES.glob("*.wav"):
        (tmp_path / speech.name).symlink_to(speech)
    ran = antiphon("replay", tmp_path / "scenarios", "--keep", tmp_path, *target)
    assert ran.returncode == 0 and ran.stdout.endswith("8 passed, 0 failed\n"), ran


def test_saved_bench_runs_still_open(antiphon):
    for name, streams in {"bench_manual.json": 2, "bench_replies.json": 1}.items():
        ran = antiphon("bench", "--from-json", FILES / name)
        assert ran.returncode == 0 and f"at least {streams} stream" in ran.stdout


def test_bench_saves_the_same_fields(antiphon, target, released, tmp_path):
    options = flags(streams=1, seconds=0.5, limit_ms=60_000, json=tmp_path / "run.json")
    assert antiphon("bench", "--replies", *options, *target).returncode == 0
    saved = json.loads((tmp_path / "run.json").read_text())
    assert saved["version"] == 1
    released("bench", facts("json", saved))


def test_the_check_of_vllm_names_the_fault_where_there_is_no_vllm():
    command = [sys.executable, "-m", "antiphon_engine.voxtral.check"]
    ran = subprocess.run(command, capture_output=True, text=True)
    assert ran.returncode == 1 and "vllm" in ran.stdout.lower(), ran.stderr
