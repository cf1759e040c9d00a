import re
import shutil
import socket

import pytest

from antiphon_engine.voxtral import check
from antiphon_server.setup import checks
from tests.support.backends import MODEL, Backend


def findings(ran):
    rows = [line for line in ran.out.splitlines() if re.match("ok|note|FAULT", line)]
    return {row[6:22].strip(): (row[:6].strip(), row[22:]) for row in rows}


@pytest.fixture
def voxtral(antiphon, tmp_path, monkeypatch):
    """Examines a machine whose nvidia-smi says this, with an empty folder for a model."""
    monkeypatch.setenv("PATH", str(tmp_path))

    def examine(nvidia_smi=None):
        if nvidia_smi:
            (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\nprintf '{nvidia_smi}\\n'\n")
            (tmp_path / "nvidia-smi").chmod(0o755)
        flags = ("--engine", "voxtral", "--model", tmp_path, "--transcribe-only", "--port", 0)
        ran = antiphon("doctor", *flags)
        assert ran.code == 1
        return findings(ran)

    return examine


def test_a_sound_setup(antiphon):
    with Backend() as backend:
        flags = ("--engine", "local", "--llm-url", backend.url, "--tts-url", backend.url)
        ran = antiphon("doctor", "--port", 0, *flags)
    assert ran.code == 0 and ran.out.endswith("No faults.\n")
    found = findings(ran)
    assert "whisper" in found["listening model"][1]
    assert found["language model"] == found["voice"] == ("ok", f"{MODEL}: ready")


def test_every_fault_is_listed_with_the_flag_to_mend(antiphon):
    with socket.create_server(("127.0.0.1", 0)) as taken, socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        dead = f"http://127.0.0.1:{unused.getsockname()[1]}"
        urls = ("--vllm-url", dead, "--llm-url", f"{dead}/v1", "--tts-url", f"{dead}/v1")
        ran = antiphon("doctor", "--port", taken.getsockname()[1], *urls)
        omni = antiphon("doctor", "--port", 0, "--omni-url", dead)
    assert ran.code == 1 and ran.out.endswith("4 faults.\n")
    found = findings(ran) | findings(omni) | {"port": findings(ran)["port"]}
    for subject, flag in {
        "port": "--port",
        "listening model": "--vllm-url",
        "language model": "--llm-url",
        "voice": "--tts-url",
        "models": "--omni-url",
    }.items():
        assert found[subject][0] == "FAULT" and flag in found[subject][1]


@pytest.mark.parametrize(
    ("nvidia_smi", "verdict", "text"),
    [
        (None, "FAULT", "nvidia-smi is not installed"),
        ("Failed to initialize NVML: Driver/library version mismatch", "FAULT", "mismatch"),
        ("NVIDIA L4, 2048, 23034", "FAULT", "2.0 of 22.5 GiB free. Voxtral needs"),
        ("NVIDIA L4, 0, 23034\\nNVIDIA H100, 81000, 81559", "ok", "NVIDIA H100, with 79.1 of"),
    ],
)
def test_the_gpu(voxtral, nvidia_smi, verdict, text):
    found = voxtral(nvidia_smi)["GPU"]
    assert found[0] == verdict and text in found[1]


def test_vllm_its_model_and_its_shared_memory(voxtral, monkeypatch):
    usage = shutil.disk_usage("/")._replace(free=4096)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    monkeypatch.setattr(checks, "find_spec", lambda _: None)
    found = voxtral()
    assert found["vLLM"][0] == "FAULT" and "`gpu` extra" in found["vLLM"][1]
    assert found["/dev/shm"][0] == "FAULT" and "--shm-size" in found["/dev/shm"][1]
    assert found["listening model"][0] == "FAULT" and "params.json" in found["listening model"][1]

    monkeypatch.setattr(checks, "find_spec", lambda _: True)
    monkeypatch.setattr(check, "check_vllm", lambda: ["A hook is missing."])
    assert voxtral()["vLLM"] == ("FAULT", "A hook is missing.")
