"""The built-in Voxtral's process."""

from typing import Any

from antiphon_engine.host.process import HostedModel, capture_stderr, serve
from antiphon_engine.voxtral.decode.environment import (
    explain,
    prepare,
    require_device,
    require_tested_vllm,
)
from antiphon_engine.voxtral.messages import VoxtralOptions


def _load(fields: dict[str, Any]) -> HostedModel:
    options = VoxtralOptions(**fields)
    prepare()
    require_tested_vllm()
    require_device()
    # These read the environment as they load, and `boot` needs the vLLM that was just checked.
    from antiphon_engine.voxtral.decode import checkpoint

    needs_weights = options.vllm_args.get("load_format") != "dummy"
    folder = checkpoint.locate(options.model, needs_weights=needs_weights)
    capture_stderr()
    from antiphon_engine.voxtral.decode.boot import boot

    return boot(options, folder)


if __name__ == "__main__":
    serve(_load, explain)
