"""Installs outside the checkout: the wheel, git, and the steps of the Dockerfiles."""

import os
import re
import subprocess
import sys
from importlib.metadata import metadata
from pathlib import Path
from urllib.parse import urljoin, urlsplit

import pytest
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from antiphon_engine.voxtral import TESTED_VLLM_VERSIONS
from tests.peers.deploy.docker_files import copy_build_context, instructions, run, variables
from tests.support.paths import ROOT, peer_env
from tests.support.server import fixture, server_process

UV = Path(sys.executable).with_name("uv")
CONSTRAINTS = ROOT / "constraints.txt"


@pytest.fixture
def venv(tmp_path, monkeypatch):
    """An empty environment, first on PATH, and a working folder far from the checkout."""
    run(UV, "venv", "--python", sys.executable, tmp_path / "venv")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{tmp_path / 'venv/bin'}:{UV.parent}:{os.environ['PATH']}")
    monkeypatch.setenv("VIRTUAL_ENV", str(tmp_path / "venv"))
    for name in ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE"):
        monkeypatch.delenv(name, raising=False)
    return tmp_path / "venv"


def add_pip_and_dependencies():
    """uv links the declared dependencies from its cache, which pip would take minutes to unpack."""
    run(UV, "pip", "install", "-c", CONSTRAINTS, "-r", ROOT / "pyproject.toml", "pip")


def build_steps(dockerfile, context):
    """The RUN steps that need no root, with the build context where its mount would be."""
    return [
        re.sub(r"--mount=\S+|--no-cache\b(?!-)", "", step).replace("/src", str(context))
        for step in instructions(dockerfile, "RUN")
        if not step.startswith("useradd")
    ]


def resolve(*requirements, python="3.12", platform="x86_64-manylinux_2_35"):
    """Versions, by default for the Linux and Python of vLLM's images. Nothing is installed."""
    target = [f"--python-version={python}", f"--python-platform={platform}"]
    target += ["--python", sys.executable, "--no-python-downloads"]
    pins = run(UV, "pip", "compile", *target, "-", input="\n".join(requirements))
    return dict(re.findall(r"^(\S+)==(\S+)", pins, re.MULTILINE))


def assert_installed(venv):
    assert run(venv / "bin/antiphon", "--version").startswith("antiphon ")
    where = "import antiphon_engine as e, antiphon_server as s; print(e.__file__, s.__file__)"
    paths = run(venv / "bin/python", "-c", where).split()
    assert [Path(path).is_relative_to(venv) for path in paths] == [True, True]


async def assert_talks_and_serves_its_page(venv):
    assert_installed(venv)
    with server_process("--engine", "local", python=venv / "bin/python") as server:
        async with server.connect(turn_detection=None) as caller:
            assert "capital of france" in (await caller.transcribe(fixture("capital.wav"))).lower()
            response = await caller.respond()
            assert "Paris" in response["output"][0]["content"][0]["transcript"]
            assert len(caller.reply_audio(response["id"])) > 24_000

        page = await server.request("GET", "/")
        assert page.headers["content-type"].startswith("text/html")
        links = re.findall(r'(?:src|href)="([^"#]+)"', page.text)
        assets = [urljoin("/", link) for link in links if not urlsplit(link).scheme]
        assert any(path.endswith(".js") for path in assets)
        for path in assets:
            assert (await server.request("GET", path)).status_code == 200, path


async def test_a_wheel_runs_the_main_job(venv, tmp_path):
    # From the source archive, so that a file missing from either shows.
    run(UV, "build", "--out-dir", tmp_path / "dist", ROOT)
    [wheel] = (tmp_path / "dist").glob("*.whl")
    run(UV, "pip", "install", "-c", CONSTRAINTS, wheel)
    await assert_talks_and_serves_its_page(venv)
    assert "rate is 0.0%" in run(venv / "bin/antiphon", "doctor", "--engine=local", "--listen")


async def test_an_install_from_git_runs_the_main_job(venv):
    add_pip_and_dependencies()
    run(venv / "bin/pip", "install", f"git+{ROOT.as_uri()}")
    await assert_talks_and_serves_its_page(venv)


def test_the_cpu_images_install_step(venv, tmp_path):
    add_pip_and_dependencies()
    [install] = build_steps("Dockerfile.cpu", copy_build_context(tmp_path / "src"))
    run("sh", "-c", install)
    assert_installed(venv)
    run(venv / "bin/python", "-c", "import opentelemetry.exporter.otlp.proto.http")


def test_the_gpu_images_install_and_check_steps(venv, tmp_path):
    """vLLM's CPU build stands in for the base image's vLLM, which is gigabytes of CUDA."""
    (tmp_path / "from_the_image.txt").write_text("vllm\n")
    environ = os.environ | variables("Dockerfile", "ARG")
    environ["UV_EXCLUDE"] = str(tmp_path / "from_the_image.txt")
    environ["UV_CONSTRAINT"] = str(ROOT / "tests/peers/vllm/constraints.txt")
    install, check = build_steps("Dockerfile", copy_build_context(tmp_path / "src"))
    run("sh", "-c", install.replace("--compile-bytecode", ""), env=environ)
    assert_installed(venv)

    without_vllm = subprocess.run(["sh", "-c", check], capture_output=True, text=True)
    assert without_vllm.returncode == 1
    assert "vllm" in without_vllm.stdout
    [ours], [vllms] = (env.glob("lib/*/site-packages") for env in (venv, peer_env("vllm")))
    (ours / "base_image.pth").write_text(str(vllms))
    run("sh", "-c", check)


def test_the_extras_resolve_with_the_base_images_vllm():
    pins = resolve(f"{ROOT}[traces,gpu,ray]")
    assert instructions("Dockerfile", "FROM") == [f"vllm/vllm-openai:v{pins['vllm']}"]
    assert pins["vllm"] in TESTED_VLLM_VERSIONS
    assert Version(pins["fastapi"]) < Version("0.137")


def test_the_python_range_ends_where_the_wheels_do():
    allowed = SpecifierSet(metadata("antiphon")["Requires-Python"])
    assert "3.14" in allowed and "3.15" not in allowed
    assert "onnxruntime" in resolve(str(ROOT), python="3.14")


def test_apple_silicon_resolves(monkeypatch):
    monkeypatch.setenv("MACOSX_DEPLOYMENT_TARGET", "15.0")
    assert "onnxruntime" in resolve(str(ROOT), platform="aarch64-apple-darwin")


def omni_additions():
    return instructions("Dockerfile.omni", "RUN")[0].partition("--no-cache")[2].split()


def test_the_omni_images_additions_resolve_with_its_vllm():
    [base] = instructions("Dockerfile.omni", "FROM")
    version = base.rpartition(":v")[2]
    pins = resolve(f"vllm=={version}", f"vllm-omni=={version}", *omni_additions())
    assert omni_additions()
    assert pins.keys() >= {addition.partition("==")[0] for addition in omni_additions()}


def test_the_omni_images_additions_hold_what_the_vocoder_loads(tmp_path):
    """vLLM-Omni imports hyperpyyaml, which imports the classes that the model's flow.yaml names."""
    run(UV, "pip", "install", "--no-deps", "--target", tmp_path, *omni_additions())
    for module in (
        "hyperpyyaml/__init__.py",
        "cosyvoice2/flow/flow.py",
        "cosyvoice2/transformer/upsample_encoder_v2.py",
    ):
        assert (tmp_path / module).is_file()
    assert " ".join(omni_additions()) in (ROOT / "docs/minicpm.md").read_text()
