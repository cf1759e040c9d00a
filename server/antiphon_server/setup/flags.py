"""Reads the settings of config.py from flags, or else from ANTIPHON_ variables."""

import argparse
import os
from collections.abc import Sequence
from dataclasses import MISSING, fields
from typing import Annotated, Any, get_args

from antiphon_engine.contract.errors import StartupError
from antiphon_server.setup.config import Config, Setting, Timeouts

SETTINGS = {
    setting.name or field.name: (field, setting)
    for field in (*fields(Config), *fields(Timeouts))
    for setting in get_args(field.type)
    if isinstance(setting, Setting)
}
_GO_TOGETHER = (("webhook_url", "webhook_secret"), ("twilio_url", "twilio_auth_token"))
_WORDING = {
    "greater_than_equal": "the minimum is {ge}",
    "less_than_equal": "the maximum is {le}",
    "multiple_of": "must be a multiple of {multiple_of}",
    "int_parsing": "this is not a whole number",
    "bool_parsing": "must be yes or no",
    "literal_error": "must be {expected}",
    "dict_type": "must be a JSON object",
    "value_error": "{error}",
}


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def add_server_flags(parser: argparse.ArgumentParser) -> list[argparse.Action]:
    parser.epilog = "Each flag can also be set as ANTIPHON_<NAME>, such as ANTIPHON_API_KEY."
    parser.set_defaults(usage_error=parser.error)
    titles = dict.fromkeys(setting.group for _, setting in SETTINGS.values())
    groups = {title: parser.add_argument_group(title) for title in titles}
    flags = []
    for name, (field, setting) in SETTINGS.items():
        has_default = field.default and isinstance(field.default, str | int)
        text = f"{setting.help} (default: {field.default})" if has_default else setting.help
        flag = groups[setting.group].add_argument(flag_of(name), metavar=setting.metavar, help=text)
        if field.default is False:
            flag.nargs, flag.const = "?", "yes"
        flags.append(flag)
    return flags


def read_settings(args: argparse.Namespace, *, environment_only: bool = False) -> dict[str, Any]:
    """Each setting's value, by its name. A wrong one is a usage error, which never quotes it."""
    from pydantic import BeforeValidator, Field, TypeAdapter, ValidationError

    flags = {} if environment_only else vars(args)
    values = {}
    for name, (field, setting) in SETTINGS.items():
        variable, given = f"ANTIPHON_{name.upper()}", flags.get(name)
        text = (os.environ.get(variable) or None) if given is None else given
        if text is None:
            factory = field.default_factory
            values[name] = field.default if factory is MISSING else factory()
            continue
        maximum = None if setting.minimum is None else setting.maximum
        limits = Field(ge=setting.minimum, le=maximum, multiple_of=setting.step)
        checked: Any = Annotated[field.type, limits, BeforeValidator(setting.read)]
        try:
            values[name] = TypeAdapter(checked).validate_python(text)
        except ValidationError as error:
            fault = error.errors()[0]
            where = flag_of(name) + (f" ({variable})" if given is None else "")
            cause = _WORDING.get(fault["type"], "").format_map(fault.get("ctx", {})) or fault["msg"]
            args.usage_error(f"argument {where}: {cause}")
    return values


def config_from(args: argparse.Namespace) -> Config:
    values = read_settings(args)
    for name, (_, setting) in SETTINGS.items():
        if setting.only_for and values[name] and values["engine"] not in setting.only_for:
            needs = f"It needs --engine {setting.only_for[0]}."
            raise StartupError(f"{flag_of(name)} has no effect here. {needs}")
    for pair in _GO_TOGETHER:
        if bool(values[pair[0]]) != bool(values[pair[1]]):
            raise StartupError(f"Give {flag_of(pair[0])} and {flag_of(pair[1])} together.")
    timeouts = {
        field.name: values.pop(name)
        for name, (field, _) in SETTINGS.items()
        if field in fields(Timeouts)
    }
    return Config(**values, timeouts=Timeouts(**timeouts))


def parse_config(argv: Sequence[str]) -> Config:
    """The setup that `antiphon serve` would use, given these flags and the environment."""
    parser = argparse.ArgumentParser(prog="antiphon serve")
    add_server_flags(parser)
    return config_from(parser.parse_args(argv))
