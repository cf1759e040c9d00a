"""The arguments that a GPU would get, as vLLM's own parser reads them."""

import json
import os
import subprocess

from tests.support.voxtral_peer import CPU_ENV, python, tiny_checkpoint

READ_ARGS = """
import json, sys
from unittest import mock
from antiphon_engine.voxtral.decode import boot
from antiphon_engine.voxtral.link import Settings

def read(overrides):
    with mock.patch.object(boot, "current_platform", **{"is_cpu.return_value": False}):
        args = boot.engine_args(Settings("tiny", 1024, 352, overrides), sys.argv[1])
    attention = boot.AsyncEngineArgs(**args).create_engine_config().attention_config
    return {
        "attention": attention.backend and attention.backend.name,
        "requests": args["max_num_seqs"],
        "graphs": args["compilation_config"]["cudagraph_capture_sizes"],
    }

print(json.dumps([read(overrides) for overrides in json.load(sys.stdin)]))
"""


def test_attention_is_tritons_unless_the_user_chooses_and_every_batch_has_a_close_graph():
    choices = [
        {},
        {"attention_backend": "FLASH_ATTN"},
        {"attention_config": {"backend": "FLASH_ATTN"}},
        {"attention_config": {"flash_attn_version": 2}},
    ]
    output = subprocess.check_output(
        [python(), "-c", READ_ARGS, tiny_checkpoint()],
        input=json.dumps(choices),
        env=os.environ | CPU_ENV,
        text=True,
    )
    default, *chosen = json.loads(output.splitlines()[-1])
    assert default["attention"] == "TRITON_ATTN"
    assert [args["attention"] for args in chosen] == ["FLASH_ATTN", "FLASH_ATTN", None]
    for batch in range(64, default["requests"] + 1):
        assert min(size for size in default["graphs"] if size >= batch) < 1.25 * batch
