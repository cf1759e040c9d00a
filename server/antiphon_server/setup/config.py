"""How a server is set up. Each field is a flag of `antiphon serve`."""

from collections.abc import Mapping
from dataclasses import dataclass, field

MAX_WORKERS = 64


@dataclass(frozen=True, slots=True)
class Timeouts:
    idle_s: float = 900
    resume_grace_s: float = 30
    drain_s: float = 20
    unread_s: float = 30
    """How long a client may leave an event unread."""
    ping_s: float = 10
    """The time between pings, and also how long an answer may take."""


@dataclass(frozen=True, slots=True)
class Config:
    engine: str = "auto"
    host: str = "127.0.0.1"
    port: int = 8000
    api_key: str | None = field(default=None, repr=False)
    allow_no_key: bool = False
    allow_origin: tuple[str, ...] = ()
    allow_host: tuple[str, ...] = ()
    model: str | None = None
    max_model_len: int | None = None
    max_sessions: int | None = None
    workers: int = 1
    transcribe_only: bool = False
    vllm_url: str | None = None
    vllm_api_key: str | None = field(default=None, repr=False)
    vllm_args: Mapping[str, object] = field(default_factory=dict)
    omni_url: str | None = None
    transcriber_model: str | None = None
    llm_url: str | None = None
    llm_model: str | None = None
    llm_max_model_len: int | None = None
    llm_api_key: str | None = field(default=None, repr=False)
    tts_url: str | None = None
    tts_model: str | None = None
    tts_api_key: str | None = field(default=None, repr=False)
    sim_options: Mapping[str, object] = field(default_factory=dict)
    timeouts: Timeouts = Timeouts()
    log_level: str = "info"
    log_format: str = "text"
