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

from antiphon_server.setup import sizing
from antiphon_server.setup.config import Timeouts
from antiphon_server.setup.flags import SETTINGS, parse_config
from tests.peers.deploy.docker_files import (
    DOCKER,
    VARIANTS,
    compose_services,
    copy_build_context,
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
# What nvidia-smi gives as the total and as free, in MiB, for each column of the manual's table.
CARDS = {
    "L4": (23_034, 22_560),
    "RTX 4090": (24_564, 24_200),
    "L40S": (46_068, 45_400),
    "H100": (81_559, 81_000),
    "H200": (143_771, 143_150),
}
CHAT_MIB_BESIDE_KV = {"smallest": 8850, "largest": 9400}


def environment_of(service):
    return variables(dockerfile_of(service), "ENV") | service["environment"]


def command_of(service):
    [entrypoint] = instructions(dockerfile_of(service), "ENTRYPOINT")
    return (service["entrypoint"] or json.loads(entrypoint)) + service["command"]


def put_on_path(folder, monkeypatch, **programs):
    for name, body in programs.items():
        (path := folder / name.replace("_", "-")).write_text(f"#!/bin/sh\n{body}\n")
        path.chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}:{DOCKER}:{os.environ['PATH']}")


def after_the_split(service, card_mib, folder, monkeypatch):
    """The arguments and the variables with which the container's program starts."""
    show = "import json, os, sys; print(json.dumps([sys.argv[1:], dict(os.environ)]))"
    program = f'exec {sys.executable} -c "{show}" "$@"'
    put_on_path(folder, monkeypatch, nvidia_smi=f"echo {card_mib}", vllm=program, antiphon=program)
    given = {name: value for name, value in environment_of(service).items() if value is not None}
    return json.loads(run(*command_of(service), env=given | {"PATH": os.environ["PATH"]}))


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
@pytest.mark.parametrize("settings", [KEY, example_settings()], ids=["defaults", "example"])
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
    shown = example_settings()
    passed_on = {name for name in shown if name.startswith("ANTIPHON_")} - set(defaults)
    passed_on |= set(re.findall(r"^ +([A-Z_]+):$", text, re.MULTILINE))
    assert defaults == {name: value for name, value in shown.items() if name not in passed_on}


def test_the_split_is_as_documented_and_vllms_parsers_take_it(tmp_path, monkeypatch):
    services, cards, voices = compose_services(tmp_path, "compose.yaml", KEY), [], []
    monkeypatch.setattr(sizing, "hub_file", lambda *_: tmp_path)
    for total_mib, free_mib in CARDS.values():
        arguments, _ = after_the_split(services["chat"], total_mib, tmp_path, monkeypatch)
        command, environ = after_the_split(services["antiphon"], total_mib, tmp_path, monkeypatch)
        assert command == ["serve"]
        config = our_config(environ, monkeypatch)
        cards.append({"chat": arguments, "voxtral": config.vllm_args})
        free_mib -= int(arguments[-1].partition("=")[2]) >> 20
        free_mib -= CHAT_MIB_BESIDE_KV["largest" if total_mib > 24 * 1024 else "smallest"]
        put_on_path(tmp_path, monkeypatch, nvidia_smi=f"echo 'Card, {free_mib}, {total_mib}, 580'")
        voices.append((sizing.with_voice(config).tts_model or "piper").title())
    names = [*variables("Dockerfile", "ENV"), *variables("Dockerfile.omni", "ENV")]
    given = {"cards": cards, "variables": [name for name in names if name.startswith("VLLM_")]}
    parsed = in_peer("vllm", "vllm_parsers.py", input=json.dumps(given), cwd=tmp_path)
    assert parsed["unknown_variables"] == []

    voxtral, chat = (
        [f"{size / GIB:.1f}" for size in sizes] for sizes in zip(*parsed["kv_bytes"], strict=True)
    )
    rows = {"": CARDS, "Voxtral KV cache": voxtral, "Chat KV cache": chat, "Voice": voices}
    for name, cells in rows.items():
        assert f"{name} | {' | '.join(cells)} |" in (ROOT / "docs/deploy.md").read_text()


@pytest.mark.parametrize(
    ("card_mib", "settings"), [(CARDS["H200"][0], example_settings()), ("[N/A]", KEY)]
)
def test_a_chosen_split_or_an_unknown_size_gives_the_examples(
    tmp_path, monkeypatch, card_mib, settings
):
    services, shown = compose_services(tmp_path, "compose.yaml", settings), example_settings()
    arguments, _ = after_the_split(services["chat"], card_mib, tmp_path, monkeypatch)
    assert arguments[-2:] == [
        f"--max-num-seqs={shown['CHAT_MAX_NUM_SEQS']}",
        f"--kv-cache-memory-bytes={shown['CHAT_KV_BYTES']}",
    ]
    _, environ = after_the_split(services["antiphon"], card_mib, tmp_path, monkeypatch)
    kv_bytes = our_config(environ, monkeypatch).vllm_args["kv_cache_memory_bytes"]
    assert kv_bytes == int(shown["VOXTRAL_KV_BYTES"])


def test_the_split_is_in_the_image_and_names_a_missing_gpu(tmp_path, monkeypatch):
    [copy] = instructions("Dockerfile", "COPY")
    put_on_path(tmp_path, monkeypatch, nvidia_smi="exit 9")
    script = copy_build_context(tmp_path / "src") / copy.split()[-2]
    with pytest.raises(AssertionError, match="sees no GPU"):
        run(script, "antiphon")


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
