import pytest_asyncio

from tests.peers.browser.driver import chromium


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def browser():
    async with chromium() as browser:
        yield browser
