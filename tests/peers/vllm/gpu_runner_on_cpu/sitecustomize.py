"""On PYTHONPATH, makes the host use what vLLM uses on a GPU: the V2 runner, whose kernels then run
in Triton's interpreter, and scheduling one step ahead."""

import os
import sys
from unittest import mock

if "antiphon_engine.voxtral.decode" in sys.orig_argv:
    os.environ |= {"TRITON_INTERPRET": "1", "VLLM_USE_V2_MODEL_RUNNER": "1"}
    from triton.backends import backends

    with mock.patch.dict(backends, cpu=backends["nvidia"]):
        import vllm.triton_utils  # noqa: F401 (it looks for a CPU back end as it loads)
    from vllm.platforms.cpu import CpuPlatform

    configure = CpuPlatform.check_and_update_config

    def configure_with_async_scheduling(config):
        configure(config)
        config.scheduler_config.async_scheduling = True

    CpuPlatform.check_and_update_config = staticmethod(configure_with_async_scheduling)
