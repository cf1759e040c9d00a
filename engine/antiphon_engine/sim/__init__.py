"""The simulator: an engine that needs no model. See docs/simulator.md."""

import logging
from collections.abc import Mapping

from antiphon_engine.audio.vad import VoiceDetector
from antiphon_engine.cascade import Cascade, Deadlines, Reader
from antiphon_engine.contract.engine import Engine
from antiphon_engine.contract.errors import StartupError
from antiphon_engine.contract.parts import LanguageModel, Voice
from antiphon_engine.sim.chat import SimChat
from antiphon_engine.sim.duplex import SimDuplex
from antiphon_engine.sim.options import parse_options
from antiphon_engine.sim.recogniser import SimRecogniser
from antiphon_engine.sim.voice import SimVoice

logger = logging.getLogger(__name__)


def build_simulator(
    max_model_len: int | None,
    llm_max_model_len: int | None,
    options: Mapping[str, object],
    detector: VoiceDetector,
    language_model: LanguageModel | None = None,
    voice: Voice | None = None,
    transcribe_only: bool = False,
    reader: Reader | None = None,
) -> Engine:
    """Raises `StartupError` for a bad option."""
    parsed = parse_options(options)
    if transcribe_only and parsed.duplex:
        raise StartupError("A duplex model always replies. Drop --transcribe-only or `duplex`.")
    logger.warning("This engine is a simulator: its transcripts and replies are made up.")
    engine = SimDuplex if parsed.duplex else Cascade
    return engine(
        "sim",
        SimRecogniser(max_model_len, parsed),
        None if transcribe_only else language_model or SimChat(llm_max_model_len, parsed.token_ms),
        None if transcribe_only else voice or SimVoice(parsed.voice_pace),
        detector,
        simulated=True,
        deadlines=Deadlines(stall_s=parsed.deadline_s),
        reader=reader if voice else None,  # its own voice is a tone for each written word
    )
