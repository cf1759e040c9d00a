"""Reads the files in docker/ as Docker would, without an engine."""

import json
import os
import re
import shlex
import shutil
import subprocess

from tests.support.paths import ROOT, peer_env

DOCKER = ROOT / "docker"
PHONE = "compose.phone.yaml"
"""It is added to a variant."""
VARIANTS = sorted(path.name for path in DOCKER.glob("compose*.yaml") if path.name != PHONE)


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=560, **options)
    assert done.returncode == 0, f"{command}\n{done.stdout[-3000:]}\n{done.stderr[-3000:]}"
    return done.stdout


def compose_services(folder, variant, settings):
    """`docker compose config` on a copy of docker/ whose .env holds these settings.

    `variant` is a file's name, or several.
    """
    copy = shutil.copytree(DOCKER, folder / "docker", dirs_exist_ok=True)
    (copy / ".env").write_text("".join(f"{name}={value}\n" for name, value in settings.items()))
    compose = peer_env("deploy") / "bin/docker-compose"
    bare = {name: os.environ[name] for name in ("PATH", "HOME")}
    files = [
        f"--file={copy / name}" for name in ([variant] if isinstance(variant, str) else variant)
    ]
    return json.loads(run(compose, *files, "config", "--format=json", env=bare))["services"]


def example_settings():
    """Every setting that .env.example shows."""
    lines = re.findall(r"^#([A-Z_]+)=(.*)$", (DOCKER / ".env.example").read_text(), re.MULTILINE)
    return {"ANTIPHON_API_KEY": "key", **dict(lines)}


def instructions(dockerfile, kind):
    text = (DOCKER / dockerfile).read_text().replace("\\\n", " ")
    return re.findall(rf"^{kind} +(.*)$", text, re.MULTILINE)


def variables(dockerfile, kind):
    """What the ENV or the ARG instructions set."""
    words = shlex.split(" ".join(instructions(dockerfile, kind)))
    return dict(word.split("=", 1) for word in words)


def dockerfile_of(service):
    return service["build"]["dockerfile"].removeprefix("docker/")


def copy_build_context(folder):
    """.dockerignore leaves out everything but the paths that it names."""
    rules = (ROOT / ".dockerignore").read_text().splitlines()
    assert "*" in rules
    folder.mkdir()
    for name in (rule[1:] for rule in rules if rule.startswith("!")):
        (folder / name).parent.mkdir(exist_ok=True)
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, folder / name)
    return folder
