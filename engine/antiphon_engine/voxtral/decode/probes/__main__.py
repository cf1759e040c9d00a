"""Runs every probe, and prints the faults as a JSON list on the last line."""

import importlib
import json
from importlib.util import find_spec

from antiphon_engine.contract.errors import StartupError
from antiphon_engine.voxtral.check import REMEDY
from antiphon_engine.voxtral.decode.environment import prepare, require_tested_vllm
from antiphon_engine.voxtral.decode.probes import Misbehaved
from antiphon_engine.voxtral.decode.probes.names import missing_names

# Module, function, and what vLLM lacks if it fails. Each loads late, as a missing name is a fault.
_PROBES = (
    ("voxtral", "profiles_one_frame", "the Voxtral profiling fix"),
    ("voxtral", "stops_at_the_limit", "the Voxtral max_model_len fix"),
    ("voxtral", "frames_audio_as_we_do", "the audio framing that the decode path reproduces"),
    ("hooks", "attention_takes_our_batches", "the attention interface of the decode path"),
    ("hooks", "model_runs_in_two_stages", "the model's parts as the decode path runs them"),
    ("hooks", "engine_takes_our_arguments", "the engine interface of the decode path"),
)


def _faults() -> list[str]:
    prepare()
    faults = []
    try:
        require_tested_vllm()
    except StartupError as error:
        faults.append(str(error))
    if not find_spec("vllm"):
        return faults
    missing = missing_names()
    faults += [f"This vLLM lacks {name}, which the decode path uses. {REMEDY}" for name in missing]
    for module, name, subject in _PROBES:
        try:
            getattr(importlib.import_module(f"{__package__}.{module}"), name)()
        except Exception as error:
            cause = str(error) if isinstance(error, Misbehaved) else repr(error)[:300]
            if missing and isinstance(error, ImportError):
                faults.append(f"Without those names, {subject} cannot be tried. {REMEDY}")
            else:
                faults.append(f"This vLLM lacks {subject}: {cause}. {REMEDY}")
    return faults


if __name__ == "__main__":
    print("\n" + json.dumps(_faults()))
