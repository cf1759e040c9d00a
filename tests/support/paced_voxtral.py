"""`antiphon serve --engine voxtral` as a process, over the stand-in of `paced_host`."""

import json
import os
from pathlib import Path

from tests.support.server import server_process

SITE = str(Path(__file__).with_name("paced_host"))


def paced_voxtral(*flags, cores=2, **options):
    """The server believes that it has so many cores, whatever this machine has."""
    path = os.pathsep.join(filter(None, (SITE, os.environ.get("PYTHONPATH"))))
    engine = ("--engine", "voxtral", "--transcribe-only", "--vllm-args", json.dumps(options))
    return server_process(*engine, *flags, env={"PYTHONPATH": path, "PACED_CORES": str(cores)})
