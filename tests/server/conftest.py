import asyncio

import uvloop

from tests.support.command import antiphon, sim_url

__all__ = ["antiphon", "sim_url"]


def pytest_asyncio_loop_factories(item):
    """Calls are tested on the server's own loop, whose UDP sockets differ from asyncio's."""
    if item.path.name.startswith("test_webrtc"):
        return {"uvloop": uvloop.new_event_loop}
    return {"asyncio": asyncio.new_event_loop}
