import pytest_asyncio
import uvloop

from tests.peers.browser.driver import chromium


def pytest_asyncio_loop_factories():
    return {"uvloop": uvloop.new_event_loop}


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def browser():
    async with chromium() as browser:
        yield browser
