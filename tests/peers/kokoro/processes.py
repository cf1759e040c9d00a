import psutil


def kokoro_process(parent_pid):
    """The one below the parent. Having none, or two, is a failure."""
    family = {child.pid for child in psutil.Process(parent_pid).children(recursive=True)}
    (process,) = [
        found
        for found in psutil.process_iter(["cmdline"])
        if found.pid in family and "antiphon_engine.kokoro" in (found.info["cmdline"] or ())
    ]
    return process
