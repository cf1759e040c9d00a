"""Kokoro's files, from Hugging Face or from a folder with the same layout."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from antiphon_engine.kokoro import DEFAULT_MODEL, DEFAULT_REVISION
from antiphon_engine.kokoro.phrase import STYLE_SIZE
from antiphon_engine.kokoro.voices import PUBLISHED
from antiphon_engine.onnx_kit import store

_DOWNLOADS_AT_ONCE = 8
_STYLES_PER_VOICE = 510


class Files(NamedTuple):
    network: Path
    vocabulary: dict[str, int]
    styles: dict[str, NDArray[np.float32]]
    """Of each voice. All are read at the start, so no caller can cause a download."""

    @classmethod
    def fetch(cls, model: str) -> "Files":
        source = store.Source(model, DEFAULT_REVISION if model == DEFAULT_MODEL else None)
        folder = Path(model).expanduser()
        with store.loading(tokenizer := source.file("tokenizer.json")):
            vocabulary = json.loads(tokenizer.read_bytes())["model"]["vocab"]
        names = [path.stem for path in folder.glob("voices/*.bin")] or list(PUBLISHED)
        with ThreadPoolExecutor(_DOWNLOADS_AT_ONCE) as pool:
            paths = list(pool.map(source.file, (f"voices/{name}.bin" for name in names)))
        styles = {name: _styles(path) for name, path in zip(names, paths, strict=True)}
        return cls(source.file("onnx/model.onnx"), vocabulary, styles)


def _styles(path: Path) -> NDArray[np.float32]:
    with store.loading(path):
        values = np.fromfile(path, np.float32, _STYLES_PER_VOICE * STYLE_SIZE)
        return values.reshape(_STYLES_PER_VOICE, STYLE_SIZE)
