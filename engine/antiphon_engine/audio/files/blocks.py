"""What the decoders share: what they yield, what they raise, and how they are given a file."""

import io
from typing import BinaryIO, TypeAlias

import numpy as np
from numpy.typing import NDArray

BLOCK_SAMPLES = 1 << 18

Block: TypeAlias = tuple[NDArray[np.floating], int]
"""Samples shaped (frames, channels) with full scale at 1, and their rate."""


class AudioFileError(Exception):
    """The file cannot be read as audio. The message gives the cause, and not the file's name."""


class AudioTooLong(AudioFileError):
    def __init__(self, max_duration_s: float) -> None:
        super().__init__(f"The audio is longer than the limit of {max_duration_s:g} s.")


class Nameless:
    """Hides a file's name, from which the libraries would guess its format."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.read, self.tell = file.read, file.tell

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        """Move in the file, without raising.

        A damaged header sends C code anywhere, and an exception cannot pass through it.
        """
        try:
            return self._file.seek(offset, whence)
        except (ValueError, OverflowError, OSError):
            return -1


class Pipe:
    """Input that cannot seek, and whose start can be looked at before it is read."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._head = bytearray()

    def peek(self, at_least: int) -> bytes:
        """The input's first bytes, which stay unread.

        Gives fewer bytes only where the input ends.
        """
        while len(self._head) < at_least and (more := self._file.read(io.DEFAULT_BUFFER_SIZE)):
            self._head += more
        return bytes(self._head)

    def read(self, size: int) -> bytes:
        data = bytes(self._head[:size])
        del self._head[:size]
        return data or self._file.read(size)
