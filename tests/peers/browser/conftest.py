import pytest
import pytest_asyncio

from tests.peers.browser.driver import chromium
from tests.support.sim_server import hear_no_echo


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def browser():
    async with chromium() as browser:
        yield browser


@pytest.fixture(autouse=True)
def no_echo(monkeypatch):
    hear_no_echo(monkeypatch)
