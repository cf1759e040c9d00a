"""The GPU's kernel for the encoder's attention, in Triton's interpreter."""

import json
import os
import subprocess
from pathlib import Path

from tests.support.voxtral_peer import CPU_ENV, DEADLINE_S, python

# Each is the streams' lengths and queries, the window and a page's size, all in frames.
CASES = [
    ([(4, 4), (64, 4), (68, 8), (128, 76), (0, 0), (0, 0)], 750, 64),
    ([(748, 4), (752, 4), (756, 4), (816, 4), (820, 20), (1500, 68)], 750, 64),
    ([(132, 4), (164, 16), (300, 36)], 160, 128),
    ([(60, 4), (68, 4), (72, 40)], 6, 32),
]


def test_it_is_plain_attention_at_the_edges_of_pages_and_of_the_window():
    output = subprocess.check_output(
        [python(), Path(__file__).with_name("encoder_attention.py")],
        input=json.dumps(CASES),
        env=os.environ | CPU_ENV | {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""},
        text=True,
        timeout=DEADLINE_S,
    )
    errors = json.loads(output.splitlines()[-1])
    assert len(errors) == len(CASES)
    assert max(errors) < 1e-5
