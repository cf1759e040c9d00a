"""What the built-in Voxtral and its process say to each other."""

import struct
from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, TypedDict

from antiphon_engine.host.messages import HostKind

# Never part of UTF-8, so it can part the steps' bytes.
STEP_SEPARATOR = b"\xff"
SAMPLE_COUNT = struct.Struct("<I")


@dataclass(frozen=True, slots=True)
class VoxtralOptions:
    model: str
    max_model_len: int
    max_sessions: int | None
    vllm_args: Mapping[str, Any]
    delay_ms: int | None = None
    """None leaves it to the checkpoint."""


class Capacity(TypedDict):
    max_conversations: int
    """How many sessions fit if their callers stop to hear replies."""
    max_streams: int
    """How many fit if their callers never stop."""
    kv_streams: int
    """How many requests the KV cache holds if all of them reach `max_model_len` at once."""
    slots: int
    """How many requests may be open. A session has two while one turn flushes into the next."""
    delay_ms: int


class VoxtralKind(IntEnum):
    AUDIO = HostKind.FIRST_OF_MODEL
    PAUSE = AUDIO + 1
    """With the samples of silence that the audio ends in."""
    END = AUDIO + 2
    STEPS = AUDIO + 3
    """From the process: the bytes of each new step's token, which for a pad are none."""
    DRAFT = AUDIO + 4
    """From the process: the samples before the pause, and then the whole text."""
    CACHE_FULL = AUDIO + 5
    """From the process, to every open stream: some are waiting for room in the KV cache."""
    BACKGROUND = AUDIO + 6
    """As a stream's first message: nobody is on a call for it, so live streams go first."""
    EXPECT_PAUSE = AUDIO + 7
