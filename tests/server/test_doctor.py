import json
import re
import shutil
import socket

import pytest

from antiphon_engine.voxtral import check
from antiphon_server.setup import checks
from tests.support.backends import MODEL, Backend
from tests.support.cards import H200, L4, RTX_4090, T4, plug_in
from tests.support.command import FAST_SIM
from tests.support.paths import FIXTURES


def findings(ran):
    rows = [line for line in ran.out.splitlines() if re.match("ok|note|FAULT", line)]
    return {row[6:22].strip(): (row[:6].strip(), row[22:]) for row in rows}


@pytest.fixture
def voxtral(antiphon, tmp_path, monkeypatch):
    """Examines a machine with these cards, and an empty folder for a model."""

    def examine(cards=(), *more, **driver):
        plug_in(monkeypatch, *cards, **driver)
        flags = ("--engine", "voxtral", "--model", tmp_path, "--transcribe-only", "--port", 0)
        ran = antiphon("doctor", *flags, *more)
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
    ("cards", "subject", "verdict", "text"),
    [
        ([], "GPU", "FAULT", "Driver Not Loaded"),
        ([T4], "GPU", "FAULT", "compute capability 7.5"),
        ([L4._replace(free_mib=2048)], "GPU memory", "FAULT", "2.0 GiB free, and the models need"),
        ([L4._replace(free_mib=0), H200], "GPU", "ok", "H200, with 139.8 of 140.4 GiB free"),
        ([L4], "GPU memory", "ok", "about 188 conversations or 30 transcription streams"),
    ],
)
def test_the_gpu(voxtral, cards, subject, verdict, text):
    found = voxtral(cards)[subject]
    assert found[0] == verdict and text in found[1]


def test_a_missing_compiler_is_a_fault(voxtral, monkeypatch):
    assert voxtral([L4])["compiler"][0] == "ok"
    monkeypatch.setattr(shutil, "which", lambda _: None)
    verdict, text = voxtral([L4])["compiler"]
    assert verdict == "FAULT" and "apt install gcc" in text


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


@pytest.mark.parametrize(("driver", "verdict"), [("575.57.08", "FAULT"), ("580.65.06", "ok")])
def test_the_driver_is_named_and_an_old_one_faults_only_the_built_in_vllm(
    voxtral, antiphon, driver, verdict
):
    found, text = voxtral([L4], driver=driver)["driver"]
    assert found == verdict and driver in text and ("580 or later" in text) == (verdict == "FAULT")
    ran = antiphon("doctor", "--port", 0, *FAST_SIM)
    assert ran.code == 0 and findings(ran)["driver"] == ("ok", f"NVIDIA {driver}")
    assert "flush" not in findings(ran)


@pytest.mark.parametrize(
    ("card", "flags", "steps", "cost"),
    [
        (L4, (), 17, "23 ms at this card's 300 GB/s"),
        (RTX_4090, ("--delay-ms", 2400), 41, "7 ms at this card's 1008 GB/s"),
    ],
)
def test_the_cost_of_the_flush(voxtral, card, flags, steps, cost):
    verdict, text = voxtral([card], *flags)["flush"]
    assert verdict == "note" and f"{steps} steps" in text and cost in text
    assert "not measured" in text


@pytest.mark.long
def test_the_local_engine_hears_every_word(antiphon):
    ran = antiphon("doctor", "--engine", "local", "--listen")
    assert ran.code == 0 and ran.out.endswith("is 0.0%.\nNo faults.\n"), ran.out
    assert len(re.findall("^ok +heard", ran.out, re.MULTILINE)) == 5
    assert re.search("heard +What is the capital of France", ran.out)


def test_the_simulator_hears_wrong_words(antiphon):
    ran = antiphon("doctor", "--listen", *FAST_SIM)
    assert ran.code == 1 and len(re.findall("^wrong +heard", ran.out, re.MULTILINE)) == 5
    assert findings(ran)["words"][0] == "FAULT"


@pytest.mark.long
def test_one_wrong_word_in_a_folder_of_clips_is_a_fault(antiphon, tmp_path):
    for name in ("capital.wav", "germany.wav"):
        shutil.copy(FIXTURES / name, tmp_path)
    texts = {
        "capital.wav": "WHAT is the capital, of France",
        "germany.wav": "And what about Spain?",
    }
    (tmp_path / "manifest.json").write_text(json.dumps(texts), encoding="utf-8-sig")
    ran = antiphon("doctor", "--engine", "local", "--listen", tmp_path)
    assert ran.code == 1 and findings(ran)["words"] == ("FAULT", "The word error rate is 10.0%.")
    assert re.search(
        r"said +And what about Spain.*\nwrong +heard +[Aa]nd what about Germany", ran.out
    )


@pytest.mark.parametrize(
    ("manifest", "cause"),
    [
        (None, "manifest.json: No such file"),
        ("{", "must give the words of each clip"),
        ("{}", "must give the words of each clip"),
        ('{"a.wav": 1}', "must give the words of each clip"),
        ('{"a.wav": "one"}', "a.wav: The file cannot be read"),
    ],
)
def test_a_wrong_folder_is_refused_before_the_engine_starts(antiphon, tmp_path, manifest, cause):
    if manifest:
        (tmp_path / "manifest.json").write_text(manifest)
    ran = antiphon("doctor", "--listen", tmp_path)
    assert (ran.code, ran.out) == (1, "") and cause in ran.err and ran.err.count("\n") == 1


def test_an_engine_that_cannot_start_is_examined(voxtral):
    found = voxtral([L4], "--listen", driver="550.54")
    assert found["words"][0] == found["driver"][0] == "FAULT"
