"""Finds or downloads a checkpoint, and refuses one that is incomplete or framed differently."""

import json
import struct
from pathlib import Path
from typing import Any

from antiphon_engine.audio import framing
from antiphon_engine.audio.pcm import LISTEN_RATE_HZ
from antiphon_engine.contract.errors import StartupError
from antiphon_engine.onnx_kit.store import Source
from antiphon_engine.voxtral import WEIGHTS_FILE
from antiphon_engine.voxtral.decode.stream_audio import MEL_HOP_SAMPLES, MEL_WINDOW_SAMPLES

_SAMPLES_PER_MS = LISTEN_RATE_HZ / 1000
GEOMETRY = {
    "sampling_rate": LISTEN_RATE_HZ,
    "frame_rate": LISTEN_RATE_HZ / framing.TOKEN_SAMPLES,
    "hop_length": MEL_HOP_SAMPLES,
    "window_size": MEL_WINDOW_SAMPLES,
    "streaming_look_ahead_ms": framing.LOOK_AHEAD_SAMPLES / _SAMPLES_PER_MS,
    "streaming_look_back_ms": framing.LOOK_BACK_SAMPLES / _SAMPLES_PER_MS,
    "streaming_n_left_pad_tokens": framing.LEFT_PAD_TOKENS,
}


def locate(model: str, *, needs_weights: bool) -> Path:
    """The folder of a usable checkpoint, given a folder or a name on Hugging Face."""
    source = Source(model)
    params, tekken = _whole_file(source, "params.json"), _whole_file(source, "tekken.json")
    _check_geometry(tekken)
    if needs_weights:
        _whole_file(source, WEIGHTS_FILE)
    return params.parent


def own_delay_ms(folder: Path) -> int:
    delay_ms = _audio_section(folder / "tekken.json").get("transcription_delay_ms")
    if not isinstance(delay_ms, int | float) or delay_ms <= 0 or delay_ms % framing.TOKEN_MS:
        raise StartupError(
            f"{folder / 'tekken.json'} sets transcription_delay_ms to {delay_ms}. It must be a "
            f"multiple of {framing.TOKEN_MS}."
        )
    return int(delay_ms)


def _whole_file(source: Source, name: str) -> Path:
    path = source.file(name)
    if not _is_whole(path):
        raise StartupError(
            f"{path.resolve()} is cut short or damaged. Delete it and download it again."
        )
    return path


def _is_whole(path: Path) -> bool:
    try:
        if path.suffix == ".json":
            return isinstance(json.loads(path.read_bytes()), dict)
        with path.open("rb") as file:
            (header_bytes,) = struct.unpack("<Q", file.read(8))
            size = path.stat().st_size
            header = json.loads(file.read(min(header_bytes, size)))
        ends = [entry["data_offsets"][1] for entry in header.values() if "data_offsets" in entry]
        return bool(size == 8 + header_bytes + max(ends))
    except (ValueError, struct.error):
        return False


def _audio_section(path: Path) -> dict[str, Any]:
    audio: dict[str, Any] = json.loads(path.read_bytes()).get("audio") or {}
    return audio | dict(audio.get("audio_encoding_config", {}))


def _check_geometry(path: Path) -> None:
    found = _audio_section(path)
    for name, expected in GEOMETRY.items():
        if found.get(name) != expected:
            raise StartupError(
                f"{path} sets {name} to {found.get(name)}, and Antiphon frames audio for "
                f"{expected:g}. Use the checkpoint's published tekken.json."
            )
