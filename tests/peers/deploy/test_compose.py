"""Every compose variant, read by Docker Compose and then by the programs that it starts."""

import asyncio
import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import yaml

from antiphon_server.setup.config import Timeouts
from antiphon_server.setup.flags import SETTINGS, parse_config
from tests.peers.deploy.docker_files import (
    DOCKER,
    VARIANTS,
    compose_services,
    dockerfile_of,
    example_settings,
    instructions,
    run,
    variables,
)
from tests.support.paths import ROOT, peer_env
from tests.support.server import serving

KEY = {"ANTIPHON_API_KEY": "key"}
GIB = 1 << 30


def environment_of(service):
    return variables(dockerfile_of(service), "ENV") | service["environment"]


def command_of(service):
    [entrypoint] = instructions(dockerfile_of(service), "ENTRYPOINT")
    return (service["entrypoint"] or json.loads(entrypoint)) + service["command"]


def our_config(environment, monkeypatch):
    known = {f"ANTIPHON_{name.upper()}" for name in SETTINGS}
    ours = {name: value for name, value in environment.items() if name.startswith("ANTIPHON_")}
    assert ours.keys() <= known
    with monkeypatch.context() as patch:
        for name, value in ours.items():
            patch.setenv(name, value)
        return parse_config([])


def in_peer(name, script, *arguments, **options):
    environ = os.environ | {"HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1"}
    environ.pop("PYTHONDONTWRITEBYTECODE", None)
    python, path = peer_env(name) / "bin/python", Path(__file__).with_name(script)
    return json.loads(run(python, path, *arguments, env=environ, **options).splitlines()[-1])


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("settings", [{}, {"ANTIPHON_API_KEY": ""}])
def test_a_key_is_required(tmp_path, variant, settings):
    with pytest.raises(AssertionError, match="and set a key"):
        compose_services(tmp_path, variant, settings)


@pytest.mark.parametrize("variant", VARIANTS)
def test_services_are_ordered_confined_and_persistent(tmp_path, variant):
    services = compose_services(tmp_path, variant, KEY)
    for name, service in services.items():
        ports = service.get("ports", [])
        published = [(port["host_ip"], port["target"], port["protocol"]) for port in ports]
        media = [("127.0.0.1", number, "udp") for number in range(8100, 8132)]
        assert published == ([("127.0.0.1", 8000, "tcp"), *media] if name == "antiphon" else [])
        assert instructions(dockerfile_of(service), "USER") == ["10001"]
        assert [v["target"] for v in service["volumes"]] == [environment_of(service)["HOME"]]
        assert "/health" in service["healthcheck"]["test"][-1]
        if service.get("deploy"):
            assert int(service["shm_size"]) >= GIB
    ours = services.pop("antiphon")
    waits = {name: wait["condition"] for name, wait in ours.get("depends_on", {}).items()}
    assert waits == dict.fromkeys(services, "service_healthy")
    minutes, seconds = re.fullmatch(r"(?:(\d+)m)?(\d+)s", ours["stop_grace_period"]).groups(0)
    assert 60 * int(minutes) + int(seconds) >= 2 * Timeouts().drain_s


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("settings", [KEY, example_settings()[80]], ids=["defaults", "example"])
def test_our_parser_takes_every_variable(tmp_path, monkeypatch, variant, settings):
    services = compose_services(tmp_path, variant, settings)
    config = our_config(environment_of(services["antiphon"]), monkeypatch)
    assert (config.host, config.port, config.api_key) == ("0.0.0.0", 8000, "key")
    media = [port for port in services["antiphon"]["ports"] if port["protocol"] == "udp"]
    assert config.webrtc_ports == (int(media[0]["published"]), int(media[-1]["published"]))
    assert config.webrtc_address == settings.get("ANTIPHON_WEBRTC_ADDRESS", "127.0.0.1")
    assert config.log_format == settings.get("ANTIPHON_LOG_FORMAT", "text")
    back_ends = [urlsplit(url) for url in (config.llm_url, config.omni_url) if url]
    assert {url.hostname for url in back_ends} == services.keys() - {"antiphon"}
    for url in back_ends:
        assert f"--port={url.port}" in services[url.hostname]["command"]


def test_our_parser_takes_the_ray_configs_variables(monkeypatch):
    [app] = yaml.safe_load((ROOT / "deploy/ray.yaml").read_text())["applications"]
    config = our_config(app["runtime_env"]["env_vars"], monkeypatch)
    allowed_s = app["deployments"][0]["graceful_shutdown_timeout_s"]
    assert allowed_s >= app["args"]["linger_s"] + 2 * config.timeouts.drain_s


def test_the_example_shows_every_variable_and_the_true_defaults():
    text = "".join(path.read_text() for path in DOCKER.glob("*.yaml"))
    defaults = dict(re.findall(r"\$\{(\w+):-(.*?)\}", text))
    shown = example_settings()[24]
    passed_on = {name for name in shown if name.startswith(("ANTIPHON_", "HF_"))} - set(defaults)
    assert defaults == {name: value for name, value in shown.items() if name not in passed_on}


def test_vllms_parsers_take_every_memory_split(tmp_path, monkeypatch):
    cards = []
    for settings in example_settings().values():
        services = compose_services(tmp_path, "compose.yaml", settings)
        config = our_config(environment_of(services["antiphon"]), monkeypatch)
        program, *arguments = command_of(services["chat"])
        assert program == "vllm"
        cards.append({"chat": arguments, "voxtral": config.vllm_args})
    names = [*variables("Dockerfile", "ENV"), *variables("Dockerfile.omni", "ENV")]
    given = {"cards": cards, "variables": [name for name in names if name.startswith("VLLM_")]}
    parsed = in_peer("vllm", "vllm_parsers.py", input=json.dumps(given), cwd=tmp_path)
    assert parsed["unknown_variables"] == []

    docs = (ROOT / "docs/deploy.md").read_text()
    for engine, sizes in zip(
        ("Voxtral", "Chat"), zip(*parsed["kv_bytes"], strict=True), strict=True
    ):
        assert f"| {engine} KV cache | {' | '.join(f'{size / GIB:g}' for size in sizes)} |" in docs


def test_vllm_omnis_parser_takes_its_command(tmp_path):
    program, *arguments = command_of(
        compose_services(tmp_path, "compose.minicpm.yaml", KEY)["omni"]
    )
    assert program == "vllm-omni"
    parsed = in_peer("omni", "omni_parser.py", *arguments, cwd=tmp_path)
    assert parsed == {"port": 8000, "session_mode": "duplex"}


def test_vllm_omnis_parser_takes_the_documented_command(tmp_path):
    page = (ROOT / "docs/minicpm.md").read_text().replace("\\\n", " ")
    [command] = re.findall(r"^vllm-omni (serve .*)$", page, re.MULTILINE)
    parsed = in_peer("omni", "omni_parser.py", *shlex.split(command, comments=True), cwd=tmp_path)
    assert parsed["session_mode"] == "duplex"
    assert f"--omni-url ws://127.0.0.1:{parsed['port']}" in page


async def test_the_health_check_follows_the_server(tmp_path):
    service = compose_services(tmp_path, "compose.cpu.yaml", KEY)["antiphon"]
    _, _, flag, script = service["healthcheck"]["test"]
    async with serving("--api-key", "key") as server:
        command = [sys.executable, flag, script.replace(":8000", f":{server.port}")]

        async def status():
            done = await asyncio.to_thread(subprocess.run, command, capture_output=True)
            return done.returncode

        assert await status() == 0
        await server.service.drain()
        assert await status() == 1
