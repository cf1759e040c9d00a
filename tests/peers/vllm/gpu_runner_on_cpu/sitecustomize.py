"""On PYTHONPATH, has vLLM load the model with the V2 runner, as it does on a GPU. That runner's
kernels then run in Triton's interpreter."""

import os
import sys
from unittest import mock

if "antiphon_engine.voxtral.decode" in sys.orig_argv:
    os.environ |= {"TRITON_INTERPRET": "1", "VLLM_USE_V2_MODEL_RUNNER": "1"}
    from triton.backends import backends

    with mock.patch.dict(backends, cpu=backends["nvidia"]):
        import vllm.triton_utils  # noqa: F401 (it looks for a CPU back end as it loads)
