import json
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from huggingface_hub import constants

from antiphon_engine.contract.errors import StartupError
from antiphon_engine.onnx_kit import store
from antiphon_engine.smollm.convert import convert_llama
from antiphon_engine.whisper.convert import SETTINGS, convert_whisper
from antiphon_engine.whisper.recogniser import DEFAULT_MODEL, WhisperRecogniser
from tests.support.engine_caller import started

WHISPER_FILES = ("config.json", "generation_config.json", "tokenizer.json", "model.safetensors")


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))


@pytest.fixture
def whisper_folder(tmp_path):
    folder = tmp_path / "my whisper"
    folder.mkdir()
    for name in WHISPER_FILES:
        (folder / name).symlink_to(store.hub_file(DEFAULT_MODEL, name))
    return folder


def test_a_conversion_appears_whole_and_happens_once(empty_cache):
    def interrupted(source, folder):
        (folder / "half").touch()
        raise KeyboardInterrupt

    def finishing(source, folder):
        conversions.append(source.name)
        (folder / "whole").touch()

    conversions = []
    with pytest.raises(KeyboardInterrupt):
        store.converted("some/model", "test", interrupted)
    with ThreadPoolExecutor(4) as servers:
        [folder] = set(
            servers.map(store.converted, ["some/model"] * 4, ["test"] * 4, [finishing] * 4)
        )
    assert conversions == ["some/model"]
    assert [path.name for path in folder.iterdir()] == ["whole"]


@pytest.mark.long
async def test_a_folder_is_converted_and_served_from_an_empty_cache(empty_cache, whisper_folder):
    async with started(WhisperRecogniser(str(whisper_folder), None)) as whisper:
        assert whisper.healthy


def test_alignment_heads_that_a_model_lacks_are_not_used(empty_cache, whisper_folder):
    path = whisper_folder / "generation_config.json"
    generation = json.loads(path.read_bytes()) | {"alignment_heads": [[3, 1], [25, 6]]}
    path.unlink()
    path.write_text(json.dumps(generation))
    folder = store.converted(str(whisper_folder), "test", convert_whisper)
    heads = json.loads((folder / SETTINGS).read_bytes())["alignment_heads"]
    assert {layer for layer, _ in heads} == {3, 4, 5}


def test_a_folder_is_converted_again_when_it_changes(empty_cache, whisper_folder):
    def convert(source, folder):
        source.file("config.json")

    first = store.converted(str(whisper_folder), "test", convert)
    assert store.converted(str(whisper_folder), "test", convert) == first
    (whisper_folder / "vocab.json").write_text("{}")
    assert store.converted(str(whisper_folder), "test", convert) != first


def test_a_bad_model_gets_one_line_with_the_cause(empty_cache, whisper_folder):
    def refusal(model, convert=convert_whisper):
        with pytest.raises(StartupError) as failure:
            store.converted(str(model), "test", convert)
        assert "\n" not in str(failure.value)
        return str(failure.value)

    assert "is not a folder" in refusal(whisper_folder / "typo")
    assert "--llm-url" in refusal(whisper_folder, convert_llama)
    weights = whisper_folder / "model.safetensors"
    with weights.open("rb") as whole:
        start = whole.read(1 << 20)
    weights.unlink()
    assert "has no model.safetensors." in refusal(whisper_folder)
    weights.write_bytes(start)
    assert "cut short" in refusal(whisper_folder)


def test_without_a_network_a_cached_model_is_found_and_a_new_one_is_explained():
    store.converted(DEFAULT_MODEL, "whisper", convert_whisper)
    script = f"""
from antiphon_engine.onnx_kit import store
print(store.converted("{DEFAULT_MODEL}", "whisper", None).name)
print(store.hub_file("{DEFAULT_MODEL}", "config.json").name)
try:
    store.hub_file("never/fetched", "config.json")
except store.StartupError as error:
    print(error)
"""
    with socket.socket() as dead_end:
        dead_end.bind(("127.0.0.1", 0))
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{dead_end.getsockname()[1]}", "NO_PROXY": "*"}
        output = subprocess.check_output([sys.executable, "-c", script], env=os.environ | env)
    converted, file, refusal = output.decode().splitlines()
    assert (converted, file) == ("openai--whisper-base", "config.json")
    assert "Check the network" in refusal
