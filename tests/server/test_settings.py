"""Flags and ANTIPHON_ variables: the same text gives the same value, or the same refusal."""

import os
from operator import attrgetter

import pytest

from antiphon_server.setup.config import Config
from antiphon_server.setup.flags import SETTINGS, flag_of, parse_config


@pytest.fixture(params=["flag", "variable"])
def given(request, monkeypatch):
    """The arguments that give a setting this text."""

    def arguments(name, text):
        if request.param == "flag":
            return [f"{flag_of(name)}={text}"]
        monkeypatch.setenv(f"ANTIPHON_{name.upper()}", text)
        return []

    return arguments


@pytest.mark.parametrize(
    ("name", "text", "attribute", "value"),
    [
        ("engine", "SIM", "engine", "sim"),
        ("model", "123", "model", "123"),
        ("model", os.fsdecode(b"caf\xe9"), "model", os.fsdecode(b"caf\xe9")),
        ("api_key", " null\n", "api_key", "null"),
        ("port", "0", "port", 0),
        ("delay_ms", "2400", "delay_ms", 2400),
        ("drain_timeout", "0", "timeouts.drain_s", 0),
        ("transcribe_only", "Yes", "transcribe_only", True),
        ("allow_no_key", "0", "allow_no_key", False),
        ("llm_url", "http://127.0.0.1:1/v1/", "llm_url", "http://127.0.0.1:1/v1"),
        ("vllm_args", '{"seed": [1]}', "vllm_args", {"seed": [1]}),
        ("allow_host", "a, b,", "allow_host", ("a", "b")),
        ("allow_origin", "https://a.test/", "allow_origin", ("https://a.test",)),
    ],
)
def test_values(given, name, text, attribute, value):
    assert attrgetter(attribute)(parse_config(given(name, text))) == value


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("engine", "hush", "must be 'auto', 'local'"),
        ("port", "hush", "not a whole number"),
        ("port", "65536", "the maximum is 65535"),
        ("idle_timeout", "0", "the minimum is 1"),
        ("delay_ms", "0", "the minimum is 80"),
        ("delay_ms", "500", "a multiple of 80"),
        ("delay_ms", "2480", "the maximum is 2400"),
        ("allow_no_key", "hush", "must be yes or no"),
        ("api_key", " ", "must not be empty"),
        ("llm_url", "ftp://me:hush@127.0.0.1", "not a URL"),
        ("vllm_args", '{"hf_token": "hush"', "not valid JSON"),
        ("vllm_args", '["hush"]', "must be a JSON object"),
    ],
)
def test_a_wrong_value_is_named_but_never_quoted(antiphon, given, name, text, cause):
    arguments = given(name, text)
    ran = antiphon("serve", *arguments)
    line = ran.err.splitlines()[-1]
    assert ran.code == 2 and flag_of(name) in line and cause in line
    assert (f"ANTIPHON_{name.upper()}" in line) == (not arguments)
    assert "hush" not in ran.err


def test_a_setting_for_another_engine_is_refused(antiphon, given):
    ran = antiphon("serve", "--engine", "local", *given("delay_ms", "160"))
    assert ran == (1, "", "antiphon: --delay-ms has no effect here. It needs --engine voxtral.\n")


def test_empty_and_lower_case_variables_are_ignored(monkeypatch):
    for name in SETTINGS:
        monkeypatch.setenv(f"ANTIPHON_{name.upper()}", "")
        monkeypatch.setenv(f"antiphon_{name}", "1")
    assert parse_config([]) == Config()


def test_a_flag_replaces_its_variable_whole(monkeypatch):
    monkeypatch.setenv("ANTIPHON_PORT", "wrong")
    monkeypatch.setenv("ANTIPHON_VLLM_ARGS", '{"a": 1}')
    config = parse_config(["--port", "1", "--vllm-args", '{"b": 2}', "--allow-no-key"])
    assert config == Config(port=1, vllm_args={"b": 2}, allow_no_key=True)


def test_no_key_is_in_the_configs_repr():
    keys = [f"{flag_of(name)}=hush" for name in SETTINGS if name.endswith("api_key")]
    assert len(keys) >= 4 and "hush" not in repr(parse_config(keys))
