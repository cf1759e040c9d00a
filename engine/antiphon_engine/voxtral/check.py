"""Checks that the installed vLLM behaves as the decode path needs, with no GPU and no weights.

`python -m antiphon_engine.voxtral.check` prints each fault and exits with 1 if there is any.
"""

import subprocess
import sys

import orjson

from antiphon_engine.voxtral import TESTED_VLLM_VERSIONS

TIMEOUT_S = 900
REMEDY = f"Install vllm=={TESTED_VLLM_VERSIONS[-1]}, or run vLLM yourself and use --vllm-url."


def check_vllm() -> list[str]:
    """One line for each fault, with its remedy. Blocks for as long as vLLM takes to import."""
    # In a process of its own, because importing vLLM is loud and can crash.
    command = [sys.executable, "-P", "-m", "antiphon_engine.voxtral.decode.probes"]
    try:
        done = subprocess.run(command, capture_output=True, timeout=TIMEOUT_S, check=False)
    except subprocess.TimeoutExpired:
        return [f"vLLM could not be checked in {TIMEOUT_S} s. {REMEDY}"]
    if done.returncode:
        lines = done.stderr.decode(errors="replace").strip().splitlines()
        return [f"vLLM crashed when loaded ({lines[-1] if lines else done.returncode}). {REMEDY}"]
    faults: list[str] = orjson.loads(done.stdout.splitlines()[-1])
    return faults


def main() -> int:
    faults = check_vllm()
    print("\n".join(faults) or "vLLM has every fix and hook that Antiphon needs.")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
