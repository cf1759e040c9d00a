"""The flags that set up a server. Each can also be ANTIPHON_<NAME> in the environment."""

import argparse
import json
import os
from collections.abc import Callable, Sequence
from dataclasses import fields
from typing import Any
from urllib.parse import urlsplit

from antiphon_engine.audio.framing import MIN_MODEL_LEN
from antiphon_engine.contract.errors import StartupError
from antiphon_server.setup.config import MAX_WORKERS, Config, Timeouts

_ENGINES = ("auto", "local", "voxtral", "minicpm", "sim")
_SWITCH_WORDS = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}
_ONLY_FOR = {
    "vllm_url": ("voxtral", "auto"),
    "vllm_args": ("voxtral", "auto"),
    "omni_url": ("minicpm", "auto"),
    "sim_options": ("sim",),
}


def _whole_number(minimum: int, maximum: int = 1 << 31, why: str = "") -> Callable[[str], int]:
    def parse(text: str) -> int:
        try:
            number = int(text)
        except ValueError:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number") from None
        if number < minimum:
            raise argparse.ArgumentTypeError(f"the minimum is {minimum}{why}")
        if number > maximum:
            raise argparse.ArgumentTypeError(f"the maximum is {maximum}")
        return number

    return parse


def _one_of(*choices: str) -> Callable[[str], str]:
    """As a type, because argparse does not check a default against `choices`."""

    def parse(text: str) -> str:
        if text.lower() not in choices:
            raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(choices)}")
        return text.lower()

    return parse


def _url(text: str) -> str:
    try:
        parts = urlsplit(text)
        if parts.scheme in ("http", "https", "ws", "wss") and parts.hostname and parts.port != 0:
            return text.rstrip("/")
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a URL such as http://127.0.0.1:8001")


def _json_object(text: str) -> dict[str, object]:
    try:
        value = json.loads(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError("must be a JSON object")
    return value


def _key(text: str) -> str:
    if not text.strip():
        raise argparse.ArgumentTypeError("must not be empty")
    return text.strip()


def _names(text: str) -> tuple[str, ...]:
    return tuple(name.strip() for name in text.split(",") if name.strip())


def _origins(text: str) -> tuple[str, ...]:
    return tuple(map(_url, _names(text)))


def _switch(text: str) -> bool:
    if text.lower() not in _SWITCH_WORDS:
        raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(_SWITCH_WORDS)}")
    return _SWITCH_WORDS[text.lower()]


_CONTEXT = _whole_number(MIN_MODEL_LEN, why=", to hold the prompt, some speech and the flush")
_Flag = tuple[str, Callable[[str], object], str, str]
_GROUPS: dict[str, tuple[_Flag, ...]] = {
    "listening": (
        ("engine", _one_of(*_ENGINES), "|".join(_ENGINES), "auto: Voxtral given a GPU and vLLM"),
        ("model", str, "NAME", "the listening model: a hub name or a folder"),
        ("max_model_len", _CONTEXT, "N", "its context in tokens (80 ms each, except on minicpm)"),
        ("max_sessions", _whole_number(1), "N", "default: what the engine can hold"),
        ("vllm_url", _url, "URL", "use a running `vllm serve` for Voxtral"),
        ("vllm_api_key", _key, "KEY", "that server's key"),
        ("vllm_args", _json_object, "JSON", "engine arguments for the built-in vLLM"),
        ("omni_url", _url, "URL", "the vLLM-Omni server for minicpm"),
        ("transcriber_model", str, "NAME", "the Whisper model that transcribes for minicpm"),
        ("sim_options", _json_object, "JSON", "how the simulator behaves"),
    ),
    "replying": (
        ("transcribe_only", _switch, "", "load no language model and no voice"),
        ("llm_url", _url, "URL", "an OpenAI-compatible chat API (.../v1)"),
        ("llm_model", str, "NAME", "the language model, there or embedded"),
        ("llm_max_model_len", _whole_number(2), "N", "its limit on prompt plus output"),
        ("llm_api_key", _key, "KEY", "that API's key"),
        ("tts_url", _url, "URL", "an OpenAI-compatible speech API (.../v1)"),
        ("tts_model", str, "NAME", "the speech model there, or the embedded Piper voice"),
        ("tts_api_key", _key, "KEY", "that API's key"),
    ),
    "access": (
        ("host", str, "ADDRESS", "where to listen"),
        ("port", _whole_number(0, 65535), "N", "0 picks a free port"),
        ("api_key", _key, "KEY", "the key that callers must present"),
        ("allow_no_key", _switch, "", "listen beyond loopback with no key"),
        ("allow_origin", _origins, "URL,...", "other sites whose pages may call the server"),
        ("allow_host", _names, "NAME,...", "other names that a server with no key answers to"),
    ),
    "operation": (
        (
            "workers",
            _whole_number(1, MAX_WORKERS),
            "N",
            "processes that hold sessions, for voxtral or sim",
        ),
        ("idle_timeout", _whole_number(1), "S", "close a session that sends nothing for this long"),
        ("resume_grace", _whole_number(0), "S", "how long a dropped session waits to be resumed"),
        ("drain_timeout", _whole_number(0), "S", "how long turns may take to finish at shutdown"),
        ("log_level", _one_of("debug", "info", "warning", "error"), "LEVEL", "debug to error"),
        ("log_format", _one_of("text", "json"), "text|json", "how log lines are written"),
    ),
}
_TIMEOUT_FIELDS = {
    "idle_timeout": "idle_s",
    "resume_grace": "resume_grace_s",
    "drain_timeout": "drain_s",
}


def add_server_flags(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Each flag can also be set as ANTIPHON_<NAME>, such as ANTIPHON_API_KEY."
    for title, flags in _GROUPS.items():
        group = parser.add_argument_group(title)
        for name, parse, metavar, text in flags:
            built_in = (
                getattr(Timeouts(), _TIMEOUT_FIELDS[name])
                if name in _TIMEOUT_FIELDS
                else getattr(Config(), name)
            )
            # A default that is text goes through `type`, so the environment is checked alike.
            options: dict[str, Any] = {
                "type": parse,
                "default": os.environ.get(f"ANTIPHON_{name.upper()}") or built_in,
                "help": f"{text} (default: {built_in})" if built_in else text,
                "metavar": metavar,
            }
            if parse is _switch:
                options |= {"nargs": "?", "const": True, "metavar": "yes|no"}
            group.add_argument(f"--{name.replace('_', '-')}", **options)


def config_from(args: argparse.Namespace) -> Config:
    for name, engines in _ONLY_FOR.items():
        if getattr(args, name) and args.engine not in engines:
            flag = name.replace("_", "-")
            raise StartupError(f"--{flag} has no effect here. It needs --engine {engines[0]}.")
    timeouts = Timeouts(**{field: getattr(args, flag) for flag, field in _TIMEOUT_FIELDS.items()})
    names = (field.name for field in fields(Config) if field.name != "timeouts")
    return Config(timeouts=timeouts, **{name: getattr(args, name) for name in names})


def parse_config(argv: Sequence[str]) -> Config:
    """The setup that `antiphon serve` would use, given these flags and the environment."""
    parser = argparse.ArgumentParser(prog="antiphon serve")
    add_server_flags(parser)
    return config_from(parser.parse_args(argv))
