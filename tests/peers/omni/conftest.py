from contextlib import AsyncExitStack

import pytest

from antiphon_engine.audio.vad import VoiceDetector
from antiphon_engine.cascade import Cascade
from antiphon_engine.minicpm import MiniCpmEngine
from antiphon_engine.sim.options import SimOptions
from antiphon_engine.sim.recogniser import SimRecogniser
from tests.peers.omni.omni import Omni
from tests.support.engine_caller import started
from tests.support.server import serving


@pytest.fixture(scope="package")
def omni_process():
    omni = Omni()
    yield omni
    omni.kill()


@pytest.fixture
async def omni(omni_process):
    omni_process.ensure_running()
    await omni_process.forget_sessions()
    return omni_process


@pytest.fixture(scope="package")
def detector():
    return VoiceDetector()


@pytest.fixture
def build_engine(omni, detector):
    """Builds the engine with the simulator's recogniser as its transcriber."""

    def build(model=None, max_model_len=None):
        recogniser = SimRecogniser(None, SimOptions(step_ms=0))
        transcriber = Cascade("sim", recogniser, None, None, detector, simulated=True)
        return MiniCpmEngine(omni.url, model, max_model_len, None, transcriber)

    return build


@pytest.fixture
async def start_engine(omni, build_engine):
    async with AsyncExitStack() as engines:

        async def start(**options):
            engine = await engines.enter_async_context(started(build_engine(**options)))
            await omni.forget_sessions()
            return engine

        yield start


@pytest.fixture
async def engine(start_engine):
    return await start_engine()


@pytest.fixture
async def server(omni, build_engine):
    async with serving(engine=build_engine()) as server:
        await omni.forget_sessions()
        yield server
