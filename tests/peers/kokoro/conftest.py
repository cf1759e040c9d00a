import pytest

from antiphon_engine.kokoro import DEFAULT_MODEL, DEFAULT_REVISION
from antiphon_engine.onnx_kit import store
from tests.support.paths import peer_env


@pytest.fixture(scope="module")
def hub_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("hub")


@pytest.fixture(scope="module")
def folder(hub_cache):
    """All of Kokoro's files, where Hugging Face's cache would have them."""
    repo = hub_cache / f"models--{DEFAULT_MODEL.replace('/', '--')}"
    folder = repo / "snapshots" / DEFAULT_REVISION
    (folder / "onnx").mkdir(parents=True)
    for name in ("tokenizer.json", "onnx/model.onnx"):
        (folder / name).symlink_to(store.hub_file(DEFAULT_MODEL, name, DEFAULT_REVISION))
    (folder / "voices").symlink_to(peer_env("kokoro") / "voices")
    return folder
