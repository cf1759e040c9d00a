"""The table of a turn's stages."""

import pytest

from antiphon_server.session.input.stage import TRANSITIONS, Trigger, TurnStage, TurnState


def reachable_from(start):
    found = set(TRANSITIONS[start].values())
    for _ in TurnStage:
        found |= {after for stage in found for after in TRANSITIONS[stage].values()}
    return found


@pytest.mark.parametrize("stage", TurnStage)
def test_every_stage_leads_to_every_other(stage):
    assert reachable_from(stage) == set(TurnStage)


def test_a_turn_that_the_client_was_never_told_of_cannot_be_committed():
    state = TurnState()
    state.move(Trigger.SPEECH)
    with pytest.raises(RuntimeError, match="UNCONFIRMED cannot take COMMIT"):
        state.move(Trigger.COMMIT)
