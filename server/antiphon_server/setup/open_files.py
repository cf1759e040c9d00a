"""The process's limit on open files."""

import contextlib
import resource


def allow_many_sockets() -> None:
    """Raise the limit on open files.

    The usual soft limit of 1,024 is fewer than one GPU's callers.
    """
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
