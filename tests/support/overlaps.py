"""Steps for tests of speech over a reply, on a bare session."""

from antiphon_engine.contract.engine import Draft, Transcript
from tests.support.bare_session import INFO, BareSession

VAD = {"type": "server_vad"}
STATEMENT = (("Let me see.", 1000), (" It leaves at noon, from the second platform.", 5000))


def replying(clauses=STATEMENT, detection=VAD, info=INFO, end=False):
    bare = BareSession(detection, info=info)
    bare.send("response.create")
    bare.speak(*clauses, end=end)
    bare.events.clear()
    return bare


def pause(bare, text):
    bare.quiet(6)
    if bare.context.engine_info.gives_drafts:
        turn_id = bare.port.opened[-1]
        bare.engine(Draft(turn_id, text, len(bare.port.audio_of(turn_id))))


def say(bare, text, frames=10):
    bare.sound(frames)
    pause(bare, text)
    bare.quiet(20)
    bare.engine(Transcript(bare.port.committed[-1], text, final=True))


def kinds(bare):
    return [event["type"].rpartition(".")[2] for event in bare.events]
