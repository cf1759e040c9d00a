"""Every call here is made in a network namespace that has nothing but loopback.

So no SIP packet or look-up can leave the machine, and compose's own ports are free.
"""

import ctypes
import fcntl
import os
import socket
import struct

import pytest

from tests.support.backends import Backend
from tests.support.server import server_process

_CLONE_NEWNET = 0x40000000
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1


@pytest.fixture(scope="session")
def local_models():
    """Downloads them, while there is still a network."""
    with Backend() as chat, server_process("--engine", "local", "--llm-url", chat.url):
        pass


@pytest.fixture(scope="module")
def loopback_only():
    """Moves this thread, and so the threads and processes that it starts."""
    libc = ctypes.CDLL(None, use_errno=True)
    with open("/proc/thread-self/ns/net") as outside:
        if libc.unshare(_CLONE_NEWNET):
            cause = os.strerror(ctypes.get_errno())
            pytest.fail(f"These tests need root, to make a network namespace: {cause}")
        try:
            with socket.socket() as control:
                fcntl.ioctl(control, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
            assert [name for _, name in socket.if_nameindex() if name.startswith("e")] == []
            yield
        finally:
            assert libc.setns(outside.fileno(), _CLONE_NEWNET) == 0
