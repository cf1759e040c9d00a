import pytest

from antiphon_engine.sim import build_simulator
from tests.support.contract_suite import LISTENING_CHECKS, REPLYING_CHECKS, Subject
from tests.support.engine_caller import started
from tests.support.scripted_parts import detector
from tests.support.sim_speech import speech, words

FIRST, SECOND = words(6), words(4, start=20)
VARIANTS = {
    "paced": (None, {"step_ms": 0.1, "step_ms_per_stream": 0}),
    "smallest_context": (64, {"step_ms": 0}),
    "no_drafts": (None, {"step_ms": 0, "drafts": False}),
    "duplex": (None, {"step_ms": 0, "duplex": True}),
}


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("check", LISTENING_CHECKS + REPLYING_CHECKS)
async def test_contract(check, variant):
    max_model_len, options = VARIANTS[variant]
    async with started(build_simulator(max_model_len, None, options, detector())) as engine:
        utterances = (speech(FIRST), FIRST), (speech(SECOND), SECOND)
        await check(Subject(engine, *utterances))
