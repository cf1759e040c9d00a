"""What the Kokoro voice and its process say to each other. Each phrase has a stream of its own."""

from enum import IntEnum
from typing import Literal, TypeAlias, TypedDict

from antiphon_engine.host.messages import HostKind

Runtime: TypeAlias = Literal["auto", "torch", "onnxruntime"]


class KokoroOptions(TypedDict):
    model: str
    runtime: Runtime
    """With `auto`, torch is used if it finds a GPU."""


class Description(TypedDict):
    runner: str
    voices: list[str]
    vocabulary: dict[str, int]
    max_phonemes: int


class Order(TypedDict):
    phonemes: list[int]
    voice: str
    speed: float
    is_background: bool
    due_s: float


class KokoroKind(IntEnum):
    SAY = HostKind.FIRST_OF_MODEL
    """An `Order`, as JSON."""
    SAMPLES = SAY + 1
    """From the process: all of the phrase."""
    FAILED = SAY + 2
