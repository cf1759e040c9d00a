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

from antiphon_engine.contract.errors import StartupError
from antiphon_engine.voxtral.gpu_memory import expected_sessions
from antiphon_server.setup import sizing, split_gpu
from antiphon_server.setup.config import Timeouts
from antiphon_server.setup.flags import SETTINGS, parse_config
from antiphon_server.setup.memory_plan import MemoryPlan, plan_with_chat
from tests.peers.deploy.docker_files import (
    DOCKER,
    PHONE,
    VARIANTS,
    compose_services,
    dockerfile_of,
    example_settings,
    instructions,
    run,
    variables,
)
from tests.support.cards import H200, L4, RTX_4090, T4, Card, plug_in
from tests.support.paths import ROOT, peer_env
from tests.support.server import serving

KEY = {"ANTIPHON_API_KEY": "key"}
GIB = 1 << 30
# The columns of the manual's table.
CARDS = {
    "L4": L4,
    "RTX 4090": RTX_4090,
    "L40S": Card("NVIDIA L40S", 46_068, 45_400),
    "H100": Card("NVIDIA H100", 81_559, 81_000),
    "H200": H200,
}
SPLIT = ["python3", "-m", split_gpu.__name__]


def environment_of(service):
    return variables(dockerfile_of(service), "ENV") | service["environment"]


def command_of(service):
    [entrypoint] = instructions(dockerfile_of(service), "ENTRYPOINT")
    return (service["entrypoint"] or json.loads(entrypoint)) + service["command"]


def after_the_split(service, card, monkeypatch):
    """The arguments and the variables with which the container's program starts."""
    plug_in(monkeypatch, card)
    given = {name: value for name, value in environment_of(service).items() if value is not None}
    assert command_of(service)[: len(SPLIT)] == SPLIT
    with monkeypatch.context() as patch:
        for name, value in given.items():
            patch.setenv(name, value)
        (_, *arguments), added = split_gpu.with_share(command_of(service)[len(SPLIT) :])
    return arguments, given | added


def beside_chat(card, more_mib=0):
    """The card once the chat model has taken its share."""
    taken_mib = plan_with_chat(card.total_mib).chat_mib + more_mib
    return card._replace(free_mib=card.free_mib - taken_mib)


def server_config(services, card, monkeypatch):
    """The settings with which Antiphon's container loads its models."""
    command, environ = after_the_split(services["antiphon"], card, monkeypatch)
    assert command == ["serve"]
    monkeypatch.setattr(sizing, "_can_fetch_kokoro", lambda: True)
    return sizing.fitted_to_gpu(our_config(environ, monkeypatch))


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
        written = [v["target"] for v in service["volumes"] if not v.get("read_only")]
        records = ["/records"] if name == "antiphon" else []
        assert sorted(written) == [environment_of(service)["HOME"], *records]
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
    assert config.agents in [v["target"] for v in services["antiphon"]["volumes"]]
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
    text = "".join((DOCKER / name).read_text() for name in ("common.yaml", *VARIANTS))
    defaults = dict(re.findall(r"\$\{(\w+):-(.*?)\}", text))
    shown = example_settings()
    passed_on = {name for name in shown if name.startswith("ANTIPHON_")} - set(defaults)
    passed_on |= set(re.findall(r"^ +([A-Z_]+):$", text, re.MULTILINE))
    # The telephone line has many, so its own page has those that the example leaves out.
    of_phone = set(re.findall(r"\$\{(\w+)", (DOCKER / PHONE).read_text())) - set(defaults)
    page = (ROOT / "docs/phone.md").read_text()
    assert [name for name in of_phone if f"`{name}`" not in page] == []
    passed_on |= of_phone
    assert defaults == {name: value for name, value in shown.items() if name not in passed_on}


def test_the_split_is_as_documented_and_vllms_parsers_take_it(tmp_path, monkeypatch):
    services, cards = compose_services(tmp_path, "compose.yaml", KEY), []
    for card in CARDS.values():
        arguments, _ = after_the_split(services["chat"], card, monkeypatch)
        config = server_config(services, beside_chat(card), monkeypatch)
        assert config.tts_model == "kokoro" and split_gpu.CHAT_MODEL in arguments
        assert config == server_config(services, card, monkeypatch), "whichever starts first"
        cards.append({"chat": arguments, "voxtral": config.vllm_args})
    names = [*variables("Dockerfile", "ENV"), *variables("Dockerfile.omni", "ENV")]
    given = {"cards": cards, "variables": [name for name in names if name.startswith("VLLM_")]}
    parsed = in_peer("vllm", "vllm_parsers.py", input=json.dumps(given), cwd=tmp_path)
    assert parsed["unknown_variables"] == []

    voxtral, chat = (
        [f"{size / GIB:.1f}" for size in sizes] for sizes in zip(*parsed["kv_bytes"], strict=True)
    )
    rows = {"": CARDS, "Voxtral KV cache": voxtral, "Chat KV cache": chat}
    sessions = [map(str, expected_sessions(sizes[0] >> 20)) for sizes in parsed["kv_bytes"]]
    rows["Conversations"], rows["transcription streams"] = zip(*sessions, strict=True)
    for name, cells in rows.items():
        assert f"{name} | {' | '.join(cells)} |" in (ROOT / "docs/deploy.md").read_text()


@pytest.mark.parametrize(
    ("card", "settings"), [(H200, example_settings()), (Card("NVIDIA GB10", None, None), KEY)]
)
def test_a_chosen_split_or_an_unknown_size_gives_the_examples(
    tmp_path, monkeypatch, card, settings
):
    services, shown = compose_services(tmp_path, "compose.yaml", settings), example_settings()
    arguments, _ = after_the_split(services["chat"], card, monkeypatch)
    assert arguments[-2:] == [
        f"--max-num-seqs={shown['CHAT_MAX_NUM_SEQS']}",
        f"--kv-cache-memory-bytes={shown['CHAT_KV_BYTES']}",
    ]
    _, environ = after_the_split(services["antiphon"], card, monkeypatch)
    kv_bytes = our_config(environ, monkeypatch).vllm_args["kv_cache_memory_bytes"]
    assert kv_bytes == int(shown["VOXTRAL_KV_BYTES"])


def test_the_operators_vllm_arguments_are_kept(tmp_path, monkeypatch):
    def vllm_args(given):
        settings = KEY | {"ANTIPHON_VLLM_ARGS": f"'{json.dumps(given)}'"}
        services = compose_services(tmp_path, "compose.yaml", settings)
        return server_config(services, beside_chat(L4), monkeypatch).vllm_args

    plain = vllm_args({})
    assert vllm_args({"kv_cache_dtype": "fp8"}) == plain | {"kv_cache_dtype": "fp8"}
    assert vllm_args({"kv_cache_memory_bytes": GIB}) == plain | {"kv_cache_memory_bytes": GIB}
    in_8_bits = vllm_args({"quantization": "fp8"})
    assert in_8_bits["kv_cache_memory_bytes"] > plain["kv_cache_memory_bytes"] + 3 * GIB


def test_a_larger_chat_model_costs_the_voice_and_some_cache(tmp_path, monkeypatch):
    services = compose_services(tmp_path, "compose.yaml", KEY)
    card = beside_chat(L4, more_mib=3400)
    config = server_config(services, card, monkeypatch)
    plan = MemoryPlan(config.vllm_args["kv_cache_memory_bytes"] >> 20)
    assert config.tts_model is None and plan.voxtral_cache_mib > GIB >> 20
    assert plan.total_mib < card.free_mib


@pytest.mark.parametrize(
    ("card", "settings", "cause"),
    [
        (T4, {}, "compute capability 7.5"),
        (Card("RTX 4080", 16_376, 16_000), {}, "take 21.5 GiB, and the RTX 4080 has 16.0"),
        (L4, {"CHAT_KV_BYTES": "lots"}, "CHAT_KV_BYTES must be a whole number"),
    ],
)
def test_the_first_container_says_why_it_cannot_start(tmp_path, monkeypatch, card, settings, cause):
    chat = compose_services(tmp_path, "compose.yaml", KEY | settings)["chat"]
    with pytest.raises(StartupError, match=cause):
        after_the_split(chat, card, monkeypatch)


def test_the_split_runs_its_command_or_names_a_missing_gpu():
    with pytest.raises(AssertionError, match="sees no GPU"):
        run(sys.executable, *SPLIT[1:], "env", env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    with_a_card = (
        "import pytest, runpy; from tests.support import cards; "
        "cards.plug_in(pytest.MonkeyPatch(), cards.L4); "
        f"runpy.run_module('{split_gpu.__name__}', run_name='__main__')"
    )
    shown = run(sys.executable, "-c", with_a_card, "printenv", "ANTIPHON_VLLM_ARGS", cwd=ROOT)
    assert json.loads(shown)["kv_cache_memory_bytes"] == int(example_settings()["VOXTRAL_KV_BYTES"])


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
