import os
import re
import subprocess

from tests.support.paths import peer_env
from tests.support.voxtral_peer import CPU_ENV, python

# A release that keeps its version and every name, and changes what two of them do.
CHANGED_VLLM = """
import sys
if "antiphon_engine.voxtral.decode.probes" in sys.orig_argv:
    from vllm import forward_context
    from vllm.model_executor.models.mistral import MistralDecoderLayer

    forward = MistralDecoderLayer.forward
    MistralDecoderLayer.forward = lambda *args: (forward(*args)[0] + 1, None)
    forward_context.set_forward_context = lambda metadata, config: None
"""
# One that has moved three names, as 0.36.0 has two of them.
RENAMED_VLLM = """
import sys
if "antiphon_engine.voxtral.decode.probes" in sys.orig_argv:
    from vllm.v1 import executor, kv_cache_interface
    from vllm.v1.core import kv_cache_utils
    from vllm.v1.engine import core

    del executor.UniProcExecutor, kv_cache_interface.SlidingWindowSpec
    del kv_cache_utils._pool_bytes_per_block
"""


def check(path=""):
    command = [python(), "-m", "antiphon_engine.voxtral.check"]
    env = os.environ | CPU_ENV | {"PYTHONPATH": str(path)}
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    return done.returncode, done.stdout


def test_the_pinned_vllm_passes():
    status, output = check()
    assert status == 0, output


def test_the_release_before_the_fixes_fails_for_each_reason():
    status, output = check(peer_env("vllm") / "before-fixes")
    assert status == 1
    assert "profiles with 167,772,160 samples at a limit of 131,072" in output
    assert "max_model_len fix: a stream ran to" in output
    assert all("--vllm-url" in fault for fault in output.splitlines())


def test_every_missing_name_is_reported(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(RENAMED_VLLM)
    status, output = check(tmp_path)
    assert status == 1
    assert re.findall(r"lacks (vllm\S+),", output) == [
        "vllm.v1.core.kv_cache_utils._pool_bytes_per_block",
        "vllm.v1.executor.UniProcExecutor",
        "vllm.v1.kv_cache_interface.SlidingWindowSpec",
    ]


def test_names_that_exist_and_behave_otherwise_fail(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(CHANGED_VLLM)
    status, output = check(tmp_path)
    attention, model = output.splitlines()
    assert status == 1
    assert "attention interface" in attention
    assert "does not just scale a norm's output" in model
