"""Chooses the judges of turn-taking for a session."""

from antiphon_engine.audio.echo import EchoDetector
from antiphon_engine.contract.engine import EngineInfo
from antiphon_server.session.judges import Judges, OverlapJudge
from antiphon_server.turn_taking.end_of_turn import Endpointer
from antiphon_server.turn_taking.overlap import AnySpeechJudge, IntentJudge


def build_judges(engine: EngineInfo, interrupt_on: str = "intent") -> Judges:
    overlap: OverlapJudge
    if interrupt_on == "speech":
        overlap = AnySpeechJudge()
    elif engine.can_drop_turns:
        overlap = IntentJudge(EchoDetector(engine.output_rate_hz), gives_drafts=engine.gives_drafts)
    else:
        overlap = AnySpeechJudge(EchoDetector(engine.output_rate_hz))
    return Judges(Endpointer(engine), overlap)
