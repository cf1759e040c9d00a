"""Every setting of a server, declared once. Its flag, its variable and its help come from here.

Only the standard library is imported, so that `--help` answers at once.
"""

import base64
import contextlib
import ipaddress
import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Annotated, Any, Literal, get_args
from urllib.parse import urlsplit

from antiphon_engine.audio.framing import MIN_MODEL_LEN

MAX_WORKERS = 64

EngineName = Literal["auto", "local", "voxtral", "minicpm", "sim"]


@dataclass(frozen=True, slots=True)
class Setting:
    """Makes a field the flag `--some-name` and the variable ANTIPHON_SOME_NAME."""

    group: str
    metavar: str
    help: str
    read: Callable[[str], object] = str
    """Applied to the text before its type is checked. Its errors must not quote the text."""
    minimum: int | None = None
    maximum: int = 1 << 31
    step: int | None = None
    only_for: tuple[EngineName, ...] = ()
    name: str | None = None
    """Where it differs from the field's."""


def _url(text: str) -> str:
    try:
        parts = urlsplit(text)
        if parts.scheme in ("http", "https", "ws", "wss") and parts.hostname and parts.port != 0:
            return text.rstrip("/")
    except ValueError:
        pass
    raise ValueError("this is not a URL such as http://127.0.0.1:8001")


def _http_url(text: str) -> str:
    """As it was written, because a final slash may matter to whoever answers there."""
    if not _url(text).startswith("http"):
        raise ValueError("must start with http:// or https://")
    return text


def _webhook_secret(text: str) -> str:
    secret = text.strip()
    with contextlib.suppress(ValueError):
        key = base64.b64decode(secret.removeprefix("whsec_"), validate=True)
        if secret.startswith("whsec_") and len(key) >= 16:
            return secret
    raise ValueError("must be whsec_ and then 16 or more bytes in base64")


def _json(text: str) -> object:
    try:
        return json.loads(text)
    except ValueError as error:
        raise ValueError(f"not valid JSON: {error}") from None


def _key(text: str) -> str:
    if not text.strip():
        raise ValueError("must not be empty")
    return text.strip()


def _names(text: str) -> tuple[str, ...]:
    return tuple(name.strip() for name in text.split(",") if name.strip())


def _locales(text: str) -> tuple[str, ...]:
    found = [
        re.fullmatch(r"([a-z]{2,3})(?:[-_]([a-z]{2}))?", name) for name in _names(text.lower())
    ]
    if not all(found):
        raise ValueError("this is not a list of languages such as en-GB,de")
    return tuple(f"{m[1]}-{m[2].upper()}" if m[2] else m[1] for m in found if m)


def _urls(text: str) -> tuple[str, ...]:
    return tuple(map(_url, _names(text)))


def _mcp_urls(text: str) -> tuple[str, ...]:
    """Unlike other addresses, these keep a closing slash, which an MCP server may need."""
    for parts in map(urlsplit, _urls(text)):
        if parts.scheme not in ("http", "https") or "@" in parts.netloc:
            raise ValueError("each must be an HTTP address with no user name or password")
    return _names(text)


def _address(text: str) -> str:
    try:
        return str(ipaddress.ip_address(text.strip()))
    except ValueError:
        raise ValueError("this is not an IP address such as 203.0.113.7") from None


def _port_range(text: str) -> tuple[int, int]:
    ends = re.fullmatch(r"([0-9]{1,5})-([0-9]{1,5})", text.strip())
    if not ends or not 0 < int(ends[1]) <= int(ends[2]) <= 65535:
        raise ValueError("this is not a range of ports such as 8100-8131")
    return int(ends[1]), int(ends[2])


_listening = partial(Setting, "listening")
_replying = partial(Setting, "replying")
_access = partial(Setting, "access")
_records = partial(Setting, "call records")
_operation = partial(Setting, "operation")
_telephone = partial(Setting, "telephone")
_VOXTRAL: tuple[EngineName, ...] = ("voxtral", "auto")
_SECRET: Any = partial(field, default=None, repr=False)


@dataclass(frozen=True, slots=True)
class Timeouts:
    idle_s: Annotated[
        int,
        _operation(
            "S", "close a session that sends nothing for this long", minimum=1, name="idle_timeout"
        ),
    ] = 900
    resume_grace_s: Annotated[
        int,
        _operation(
            "S", "how long a dropped session waits to be resumed", minimum=0, name="resume_grace"
        ),
    ] = 30
    drain_s: Annotated[
        int, _operation("S", "how long turns may take at shutdown", minimum=0, name="drain_timeout")
    ] = 20
    tool_s: Annotated[
        int, _replying("S", "how long an MCP server has to answer", minimum=1, name="tool_timeout")
    ] = 20
    accept_s: Annotated[
        int, _telephone("S", "how long a call with no agent rings", minimum=1, name="ring_timeout")
    ] = 30
    silence_s: Annotated[
        int,
        _telephone(
            "S",
            "prompt a silent caller after this long; 0: never",
            minimum=0,
            name="silence_timeout",
        ),
    ] = 10
    keypad_ms: Annotated[
        int, _telephone("MS", "the pause that ends a string of keys", minimum=100)
    ] = 2500
    unread_s: float = 30
    """How long a client may leave an event unread."""
    http_s: float = 30
    """How long a client may stall in sending a request, or in reading its answer."""
    ping_s: float = 10
    """The time between pings, and also how long an answer may take."""
    connect_s: float = 15
    """How long a WebRTC caller has to connect, once its offer is answered."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Config:
    engine: Annotated[
        EngineName,
        _listening("|".join(get_args(EngineName)), "auto: Voxtral given a GPU and vLLM", str.lower),
    ] = "auto"
    model: Annotated[
        str | None, _listening("NAME", "the listening model: a hub name or a folder")
    ] = None
    max_model_len: Annotated[
        int | None,
        _listening(
            "N", "its context in tokens (80 ms each, except on minicpm)", minimum=MIN_MODEL_LEN
        ),
    ] = None
    max_sessions: Annotated[
        int | None, _listening("N", "default: what the engine can hold", minimum=1)
    ] = None
    delay_ms: Annotated[
        int | None,
        _listening(
            "MS",
            "how far Voxtral's words trail the audio: longer is more accurate. With --vllm-url, "
            "that server's delay (default: the checkpoint's own, 480)",
            minimum=80,
            maximum=2400,
            step=80,
            only_for=_VOXTRAL,
        ),
    ] = None
    vllm_url: Annotated[
        str | None,
        _listening("URL", "use a running `vllm serve` for Voxtral", _url, only_for=_VOXTRAL),
    ] = None
    vllm_api_key: Annotated[str | None, _listening("KEY", "that server's key", _key)] = _SECRET()
    vllm_args: Annotated[
        Mapping[str, object],
        _listening("JSON", "engine arguments for the built-in vLLM", _json, only_for=_VOXTRAL),
    ] = field(default_factory=dict)
    omni_url: Annotated[
        str | None,
        _listening("URL", "the vLLM-Omni server for minicpm", _url, only_for=("minicpm", "auto")),
    ] = None
    transcriber_model: Annotated[
        str | None, _listening("NAME", "the Whisper model that transcribes for minicpm")
    ] = None
    sim_options: Annotated[
        Mapping[str, object],
        _listening("JSON", "how the simulator behaves", _json, only_for=("sim",)),
    ] = field(default_factory=dict)

    transcribe_only: Annotated[bool, _replying("yes|no", "load no language model or voice")] = False
    llm_url: Annotated[
        str | None, _replying("URL", "an OpenAI-compatible chat API (.../v1)", _url)
    ] = None
    llm_model: Annotated[str | None, _replying("NAME", "the language model, there or local")] = None
    llm_max_model_len: Annotated[
        int | None, _replying("N", "its limit on prompt plus output", minimum=2)
    ] = None
    llm_api_key: Annotated[str | None, _replying("KEY", "that API's key", _key)] = _SECRET()
    llm_extra_body: Annotated[
        Mapping[str, object], _replying("JSON", "fields to add to each request to that API", _json)
    ] = field(default_factory=dict)
    tts_url: Annotated[
        str | None, _replying("URL", "an OpenAI-compatible speech API (.../v1)", _url)
    ] = None
    tts_model: Annotated[
        str | None, _replying("NAME", "the speech model there, kokoro, or Piper voices: A,B,...")
    ] = None
    tts_runtime: Annotated[
        Literal["auto", "torch", "onnxruntime"],
        _replying("auto|torch|onnxruntime", "what runs Kokoro; auto: torch on a GPU", str.lower),
    ] = "auto"
    tts_voice: Annotated[
        str | None, _replying("NAME", "the default voice, which also stands in for an unknown one")
    ] = None
    tts_language: Annotated[
        tuple[str, ...],
        _replying("CODE,...", "what --tts-url speaks, such as en-GB,de (default: any)", _locales),
    ] = ()
    tts_text: Annotated[
        Literal["spoken", "written"],
        _replying("spoken|written", "written: the voice reads numbers and marks itself", str.lower),
    ] = "spoken"
    agents: Annotated[
        str | None, _replying("FOLDER", "a YAML file for each agent, read again when it changes")
    ] = None
    mcp_servers: Annotated[
        tuple[str, ...], _replying("URL,...", "MCP servers that clients may name", _mcp_urls)
    ] = field(default=(), repr=False)
    tool_result_chars: Annotated[
        int, _replying("N", "where the result of an MCP tool is cut short", minimum=1)
    ] = 8000
    pronunciations: Annotated[
        str | None, _replying("FILE", "a TOML file of written words, and how each is said")
    ] = None
    tts_api_key: Annotated[str | None, _replying("KEY", "that API's key", _key)] = _SECRET()
    interrupt_on: Annotated[
        Literal["intent", "speech"],
        _replying("intent|speech", "speech: echo and backchannels stop a reply too", str.lower),
    ] = "intent"

    host: Annotated[str, _access("ADDRESS", "where to listen")] = "127.0.0.1"
    port: Annotated[int, _access("N", "0 picks a free port", minimum=0, maximum=65535)] = 8000
    api_key: Annotated[str | None, _access("KEY", "the key that callers present", _key)] = _SECRET()
    keys_file: Annotated[
        str | None, _access("PATH", "a TOML file of named keys, read again when it changes")
    ] = None
    allow_no_key: Annotated[bool, _access("yes|no", "listen beyond loopback with no key")] = False
    allow_origin: Annotated[
        tuple[str, ...], _access("URL,...", "other sites whose pages may call the server", _urls)
    ] = ()
    allow_host: Annotated[
        tuple[str, ...],
        _access("NAME,...", "other names that a server with no key answers to", _names),
    ] = ()
    webrtc_ports: Annotated[
        tuple[int, int] | None,
        _access("FIRST-LAST", "UDP ports for WebRTC, one per call (default: any)", _port_range),
    ] = None
    webrtc_address: Annotated[
        str | None,
        _access("ADDRESS", "where WebRTC callers reach this machine, if behind NAT", _address),
    ] = None

    webhook_url: Annotated[
        str | None, _telephone("URL", "where a call with no agent is announced", _http_url)
    ] = field(default=None, repr=False)
    webhook_secret: Annotated[
        str | None, _telephone("whsec_...", "signs that webhook", _webhook_secret)
    ] = _SECRET()
    twilio_url: Annotated[
        str | None,
        _telephone("URL", "this server as Twilio reaches it", lambda text: _url(_http_url(text))),
    ] = None
    twilio_auth_token: Annotated[
        str | None, _telephone("TOKEN", "checks Twilio's signature", _key)
    ] = _SECRET()
    twilio_key_name: Annotated[
        str, _telephone("NAME", "the key of --keys-file that Twilio's calls belong to")
    ] = "default"

    record: Annotated[
        str | None, _records("FOLDER", "keep a record of each call here (default: none)")
    ] = None
    record_days: Annotated[int, _records("N", "delete records after this long", minimum=1)] = 30
    record_max_mb: Annotated[
        int, _records("N", "delete the oldest records past this size in all", minimum=1)
    ] = 20_000
    record_cards: Annotated[
        Literal["masked", "kept"],
        _records("masked|kept", "card numbers, in a record's text and audio", str.lower),
    ] = "masked"

    workers: Annotated[
        int | None,
        _operation(
            "N",
            "processes that hold sessions, for voxtral or sim (default: what the GPU needs)",
            minimum=1,
            maximum=MAX_WORKERS,
        ),
    ] = None
    log_level: Annotated[
        Literal["debug", "info", "warning", "error"],
        _operation("LEVEL", "debug to error", str.lower),
    ] = "info"
    log_format: Annotated[
        Literal["text", "json"], _operation("text|json", "how log lines are written", str.lower)
    ] = "text"
    timeouts: Timeouts = Timeouts()

    @property
    def needs_key(self) -> bool:
        return bool(self.api_key or self.keys_file)
