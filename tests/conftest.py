import asyncio
from types import SimpleNamespace

import pytest
import uvicorn.server


@pytest.fixture(autouse=True, scope="session")
def uvicorn_polls_often():
    """Uvicorn sleeps twice for 0.1 s as it stops, and these tests stop hundreds of servers."""
    brisk = vars(asyncio) | {"sleep": lambda delay_s: asyncio.sleep(delay_s / 10)}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(uvicorn.server, "asyncio", SimpleNamespace(**brisk))
        yield
