"""WAV headers and bare samples: the parts that the libraries get wrong, or cannot take live."""

import io
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np
import soundfile

from antiphon_engine.audio.files.blocks import BLOCK_SAMPLES, AudioFileError, Block, Pipe
from antiphon_engine.audio.pcm import to_float

_MAGIC = (b"RIFF", b"RIFX", b"RF64")
_MAX_CHUNKS = 1000
# Writers that cannot seek back put a huge length in the header; some others count the header in.
_UNKNOWN_BYTES = 0x7F000000
_SLACK_BYTES = 128
_INTEGER_TAG, _EXTENSIBLE_TAG = 1, 0xFFFE
# libsndfile's names, by format tag and bits.
_SUBTYPES = {
    (1, 8): "PCM_U8",
    (1, 16): "PCM_16",
    (1, 24): "PCM_24",
    (1, 32): "PCM_32",
    (3, 32): "FLOAT",
    (3, 64): "DOUBLE",
    (6, 8): "ALAW",
    (7, 8): "ULAW",
}
WIDE = "WIDE"
"""Integers of more than 32 bits, which neither library reads."""


@dataclass(frozen=True, slots=True)
class Layout:
    rate_hz: int
    channels: int = 1
    frame_bytes: int = 2
    subtype: str | None = "PCM_16"
    """None for what `decode_samples` cannot read."""
    data_bytes: int = 0
    """0 where the length is not known."""

    def check_length(self, held_bytes: int) -> None:
        """Refuse a WAV that holds less than its header states.

        The libraries would pass over a cut-off file in silence.
        """
        if held_bytes + _SLACK_BYTES < self.data_bytes:
            share = f"{held_bytes} of its {self.data_bytes}"
            raise AudioFileError(f"The WAV file is cut short: it holds {share} bytes of audio.")


def is_cut_short(held_bytes: int, promised_bytes: int) -> bool:
    """Whether audio is missing, allowing for a header that was streamed, as AIFF's may be too."""
    return held_bytes + _SLACK_BYTES < promised_bytes < _UNKNOWN_BYTES


def is_wav(head: bytes) -> bool:
    return head[:4] in _MAGIC and head[8:12] == b"WAVE"


def read_header(file: BinaryIO) -> Layout:
    """Parse a WAV's header. Reads from the start of the file, and stops at the first sample."""
    order = ">" if file.read(12).startswith(b"RIFX") else "<"
    fields, long_size = b"", None
    for _ in range(_MAX_CHUNKS):
        chunk = file.read(8)
        if len(chunk) < 8:
            break
        name, size = struct.unpack(f"{order}4sI", chunk)
        start = file.tell()
        if name == b"fmt ":
            fields = file.read(26)
        elif name == b"ds64":  # RF64 keeps the length of its audio here.
            long_size = int.from_bytes(file.read(16)[8:], "little", signed=True)
        elif name == b"data" and len(fields) >= 16:
            if long_size is not None:
                return _layout(fields, order, max(long_size, 0))
            return _layout(fields, order, size if size < _UNKNOWN_BYTES else 0)
        file.seek(start + size + size % 2)
    missing = "data" if len(fields) >= 16 else "format"
    raise AudioFileError(f"The WAV file is cut short or damaged: it has no {missing} chunk.")


def _layout(fields: bytes, order: str, data_bytes: int) -> Layout:
    tag, channels, rate_hz, _, frame_bytes, bits = struct.unpack_from(f"{order}HHIIHH", fields)
    if not channels:
        raise AudioFileError("The WAV file's header is damaged: it has no channels.")
    subtype = None
    if order == "<" and tag == _INTEGER_TAG and frame_bytes / channels in (5, 6, 7, 8):
        subtype = WIDE
    elif order == "<" and 8 * frame_bytes == bits * channels:
        inner_tag = int.from_bytes(fields[24:], "little") if tag == _EXTENSIBLE_TAG else tag
        subtype = _SUBTYPES.get((inner_tag, bits))
    return Layout(rate_hz, channels, frame_bytes, subtype, data_bytes)


def decode_samples(file: BinaryIO | Pipe, layout: Layout) -> Iterator[Block]:
    """Decode the samples that follow the header.

    Yields whatever has arrived, without waiting for a full block.
    """
    block_bytes = BLOCK_SAMPLES // layout.channels * layout.frame_bytes
    data, read_bytes, end = b"", 0, layout.data_bytes or 1 << 63
    while more := file.read(min(block_bytes, end - read_bytes)):
        read_bytes += len(more)
        data += more
        whole_bytes = len(data) - len(data) % layout.frame_bytes
        if whole_bytes:
            yield _to_block(data[:whole_bytes], layout)
            data = data[whole_bytes:]
    layout.check_length(read_bytes)


def _to_block(data: bytes, layout: Layout) -> Block:
    if layout.subtype == WIDE:
        shape = (-1, layout.channels, layout.frame_bytes // layout.channels)
        top_bytes = np.frombuffer(data, np.uint8).reshape(shape)[..., -2:].copy()
        return to_float(top_bytes.view("<i2")[..., 0]), layout.rate_hz
    # As mono at any rate, so that no header can make libsndfile refuse it.
    with soundfile.SoundFile(
        io.BytesIO(data), "r", 1, 1, layout.subtype, "LITTLE", "RAW"
    ) as samples:
        return samples.read(dtype="float32").reshape(-1, layout.channels), layout.rate_hz
