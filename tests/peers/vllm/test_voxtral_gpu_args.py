"""The arguments that a GPU would get, as vLLM's own parser reads them."""

import json
import os
import subprocess

from tests.support.voxtral_peer import CPU_ENV, python, tiny_checkpoint

READ_ARGS = """
import json, sys
from unittest import mock
from antiphon_engine.voxtral.decode import boot
from antiphon_engine.voxtral.decode.runner import graph_sizes
from antiphon_engine.voxtral.messages import VoxtralOptions

def read(overrides, free_gib=140, total_gib=141):
    memory = int(free_gib * 2**30), total_gib << 30
    with (
        mock.patch.object(boot, "current_platform", **{"is_cpu.return_value": False}),
        mock.patch("torch.cuda.mem_get_info", return_value=memory),
    ):
        options = VoxtralOptions("tiny", 1024, 352, overrides)
        args = boot.engine_args(options, sys.argv[1])
    attention = boot.AsyncEngineArgs(**args).create_engine_config().attention_config
    return {
        "attention": attention.backend and attention.backend.name,
        "share": args["gpu_memory_utilization"],
        "rows": args["max_num_batched_tokens"],
        "graphs": graph_sizes(args["max_num_batched_tokens"]),
    }

print(json.dumps([read(*case) for case in json.load(sys.stdin)]))
"""


def read(*cases):
    output = subprocess.check_output(
        [python(), "-c", READ_ARGS, tiny_checkpoint()],
        input=json.dumps(cases),
        env=os.environ | CPU_ENV,
        text=True,
    )
    return json.loads(output.splitlines()[-1])


def test_attention_is_tritons_unless_the_user_chooses_and_every_batch_has_a_close_graph():
    default, *chosen = read(
        [{}],
        [{"attention_backend": "FLASH_ATTN"}],
        [{"attention_config": {"backend": "FLASH_ATTN"}}],
        [{"attention_config": {"flash_attn_version": 2}}],
    )
    assert default["attention"] == "TRITON_ATTN"
    assert [args["attention"] for args in chosen] == ["FLASH_ATTN", "FLASH_ATTN", None]
    for batch in range(64, default["rows"] + 1):
        assert min(size for size in default["graphs"] if size >= batch) < 1.25 * batch


def test_a_desktop_card_is_asked_only_for_what_is_free():
    empty, desktop, chosen = read([{}], [{}, 14.5, 16], [{"gpu_memory_utilization": 0.5}, 14.5, 16])
    assert (empty["share"], desktop["share"] * 16, chosen["share"]) == (0.92, 13.5, 0.5)
