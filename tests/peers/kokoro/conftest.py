import pytest

from antiphon_engine.kokoro import DEFAULT_MODEL
from antiphon_engine.onnx_kit import store
from tests.support.paths import peer_env


@pytest.fixture(scope="module")
def hub_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("hub")


@pytest.fixture(scope="module")
def folder(hub_cache):
    """All of Kokoro's files, where Hugging Face's cache would have them."""
    repo, revision = hub_cache / f"models--{DEFAULT_MODEL.replace('/', '--')}", "0" * 40
    folder = repo / "snapshots" / revision
    (folder / "onnx").mkdir(parents=True)
    (repo / "refs").mkdir()
    (repo / "refs/main").write_text(revision)
    for name in ("tokenizer.json", "onnx/model.onnx"):
        (folder / name).symlink_to(store.hub_file(DEFAULT_MODEL, name))
    (folder / "voices").symlink_to(peer_env("kokoro") / "voices")
    return folder
