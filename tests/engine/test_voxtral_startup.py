"""The real host process, as far as it gets without vLLM: a stub package stands in for it."""

import errno
import hashlib
import json
import multiprocessing
import struct
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import ClassVar
from unittest import mock

import psutil
import pytest
from huggingface_hub import constants

from antiphon_engine.contract.errors import StartupError
from antiphon_engine.host.supervisor import ModelHosts
from antiphon_engine.onnx_kit.store import Source
from antiphon_engine.voxtral import DEFAULT_MODEL, TESTED_VLLM_VERSIONS
from antiphon_engine.voxtral.built_in import BuiltInVoxtral
from antiphon_engine.voxtral.check import check_vllm
from antiphon_engine.voxtral.decode import checkpoint
from antiphon_engine.voxtral.decode.environment import explain
from antiphon_engine.voxtral.messages import VoxtralOptions
from antiphon_server.setup.config import Config
from antiphon_server.setup.registry import Shared, build_engine
from tests.support.engine_caller import started

AUDIO = {
    "sampling_rate": 16000,
    "frame_rate": 12.5,
    "audio_encoding_config": {"num_mel_bins": 128, "hop_length": 160, "window_size": 400},
    "transcription_delay_ms": 480,
    "streaming_look_ahead_ms": 2.5,
    "streaming_look_back_ms": 52.5,
    "streaming_n_left_pad_tokens": 32,
}
PLATFORMS = """
class current_platform:
    is_unspecified = lambda: {device!r} is None
    is_cuda = lambda: {device!r} == "cuda"
"""
OLD_DRIVER = """
class cuda:
    def init():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 12040).")
"""


@pytest.fixture
def install_vllm(tmp_path, monkeypatch):
    def install(source, device="cpu", torch=""):
        (tmp_path / "site/vllm").mkdir(parents=True)
        (tmp_path / "site/vllm/__init__.py").write_text(source)
        (tmp_path / "site/vllm/platforms.py").write_text(PLATFORMS.format(device=device))
        (tmp_path / "site/torch.py").write_text(torch)
        monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))

    return install


@pytest.fixture
def folder(tmp_path):
    header = json.dumps({"__metadata__": {}, "w": {"data_offsets": [0, 64]}}).encode()
    weights = struct.pack("<Q", len(header)) + header + bytes(64)
    (tmp_path / "consolidated.safetensors").write_bytes(weights)
    (tmp_path / "params.json").write_text("{}")
    (tmp_path / "tekken.json").write_text(json.dumps({"audio": AUDIO}))
    return tmp_path


def hosts():
    return [child for child in psutil.Process().children() if "-P" in child.cmdline()]


async def start_fault():
    with pytest.raises(StartupError) as raised:
        async with started(
            BuiltInVoxtral(VoxtralOptions(DEFAULT_MODEL, 1024, None, {}), ModelHosts())
        ):
            pass
    assert "\n" not in str(raised.value)
    assert not hosts()
    return str(raised.value)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("__version__ = '0.99.0'", "not 0.99.0"),
        ("raise ImportError('gone')", "Install antiphon[gpu]"),
    ],
)
async def test_an_untested_or_missing_vllm_names_the_way_round(install_vllm, source, cause):
    install_vllm(source)
    fault = await start_fault()
    assert cause in fault
    assert "--vllm-url" in fault


async def test_a_crash_at_start_is_reported(install_vllm):
    install_vllm("import os; os.kill(os.getpid(), 9)")
    assert "died while starting (signal 9)" in await start_fault()
    assert "crashed" in check_vllm()[0]


async def test_no_network_for_the_default_model(install_vllm, tmp_path, monkeypatch):
    install_vllm(f"__version__ = '{TESTED_VLLM_VERSIONS[0]}+cu130'")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    fault = await start_fault()
    assert "mistralai/Voxtral-Mini-4B-Realtime-2602" in fault
    assert "Check the network" in fault


@pytest.mark.parametrize(("device", "cause"), [(None, "found no GPU"), ("cuda", "is too old")])
async def test_an_unusable_card_is_named_before_any_download(
    install_vllm, tmp_path, monkeypatch, device, cause
):
    install_vllm(f"__version__ = '{TESTED_VLLM_VERSIONS[0]}'", device, OLD_DRIVER)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert cause in await start_fault()


def test_a_model_process_is_refused_on_other_systems(monkeypatch):
    monkeypatch.setattr("antiphon_engine.host.supervisor.sys", mock.Mock(platform="darwin"))
    with pytest.raises(StartupError, match=r"Kokoro runs in a process .* needs Linux"):
        build_engine(Config(engine="sim", tts_model="kokoro"), Shared(None, ModelHosts()))


@pytest.fixture
def hub(folder, tmp_path, monkeypatch):
    """A loopback Hugging Face that serves `folder` at each of its `commits`. The last is main."""

    class Hub(BaseHTTPRequestHandler):
        commits: ClassVar = ["a" * 40]

        def do_HEAD(self):
            *_, revision, name = self.path.split("/")
            commit = self.commits[-1] if revision == "main" else revision
            body = (folder / name).read_bytes()
            self.send_response(200 if commit in self.commits else 404)
            if commit not in self.commits:
                self.send_header("X-Error-Code", "RevisionNotFound")
            self.send_header("X-Repo-Commit", commit)
            self.send_header("ETag", f'"{hashlib.sha256(body).hexdigest()}"')
            self.send_header("Content-Length", len(body))
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        url = f"http://127.0.0.1:{server.server_port}"
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        yield Hub
        server.shutdown()


def test_the_weights_join_the_settings_though_the_hub_has_moved_on(hub):
    examined = checkpoint.locate("some/voxtral", needs_weights=False)
    hub.commits.append("b" * 40)
    assert checkpoint.locate("some/voxtral", needs_weights=True) == examined
    assert (examined / "consolidated.safetensors").is_file()


def test_a_given_revision_is_fetched_in_place_of_the_newest(hub):
    hub.commits.append("b" * 40)
    assert Source("some/voxtral", "a" * 40).file("params.json").parent.name == "a" * 40


def test_a_revision_that_the_hub_has_dropped_has_the_remedy(hub):
    checkpoint.locate("some/voxtral", needs_weights=False)
    hub.commits[:] = ["b" * 40]
    with pytest.raises(StartupError, match=r"Delete .*models--some--voxtral, and start again"):
        checkpoint.locate("some/voxtral", needs_weights=True)


def test_a_whole_checkpoint_is_found(folder):
    assert checkpoint.locate(str(folder), needs_weights=True) == folder


@pytest.mark.parametrize("name", ["consolidated.safetensors", "tekken.json", "params.json"])
@pytest.mark.parametrize("keep", [0, 1, -1])
def test_a_half_finished_download_is_named(folder, name, keep):
    (folder / name).write_bytes((folder / name).read_bytes()[:keep])
    with pytest.raises(StartupError, match=f"{name} is cut short.*download it again"):
        checkpoint.locate(str(folder), needs_weights=True)


def test_only_random_weights_need_no_file(folder):
    (folder / "consolidated.safetensors").unlink()
    assert checkpoint.locate(str(folder), needs_weights=False) == folder
    with pytest.raises(StartupError, match=r"has no consolidated\.safetensors"):
        checkpoint.locate(str(folder), needs_weights=True)


def test_another_geometry_is_refused(folder):
    audio = AUDIO | {"streaming_n_left_pad_tokens": 16}
    (folder / "tekken.json").write_text(json.dumps({"audio": audio}))
    with pytest.raises(StartupError, match=r"streaming_n_left_pad_tokens to 16.* for 32"):
        checkpoint.locate(str(folder), needs_weights=True)


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB.\nGPU 0 has"),
        ValueError("Free memory on device cuda:0 (3.1/22.0 GiB) on startup is less than desired"),
        ValueError("No available memory for the cache blocks. Try increasing"),
    ],
)
def test_each_way_to_lack_gpu_memory_has_the_remedy(error):
    assert explain(error).startswith("Too little GPU memory")
    assert "\n" not in explain(error)


def test_a_full_dev_shm_has_the_remedy():
    full = OSError(errno.ENOSPC, "No space left on device")
    with mock.patch("_multiprocessing.SemLock", side_effect=full), pytest.raises(OSError) as raised:
        multiprocessing.Lock()
    assert "--shm-size" in explain(raised.value)
    assert "--shm-size" not in explain(OSError(errno.ENOSPC, "No space left on device"))


def test_the_delay_is_the_checkpoints_own_if_it_is_whole_tokens(folder):
    assert checkpoint.own_delay_ms(folder) == 480
    (folder / "tekken.json").write_text(
        json.dumps({"audio": AUDIO | {"transcription_delay_ms": 500}})
    )
    with pytest.raises(StartupError, match=r"500. It must be a multiple of 80"):
        checkpoint.own_delay_ms(folder)


def test_a_long_delay_needs_a_longer_context():
    with pytest.raises(StartupError, match=r"delay of 2400 ms. It must be at least 88"):
        BuiltInVoxtral(VoxtralOptions(DEFAULT_MODEL, 87, None, {}, 2400), ModelHosts())
