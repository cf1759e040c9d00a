"""Texts that a session says as they stand, such as an agent's greeting."""

import dataclasses

from antiphon_engine.contract.engine import Message, Transcript
from antiphon_server.session.agent import Agent
from antiphon_server.session.commands import Greet, Say, UpdateSettings
from tests.support.bare_session import INFO, BareSession

GREETING = "Hello, this is the clinic."


def greeted(**options):
    bare = BareSession({"type": "server_vad"}, **options)
    agent = Agent(name="clinic", greeting=GREETING, pronunciations=(("Nguyen", "win"),))
    bare.receive(UpdateSettings(lambda settings: settings.for_agent(agent)))
    bare.receive(Greet())
    return bare


def recited(bare):
    return [request.recite for request in bare.port.requests.values()]


def type_in(bare, text):
    content = [{"type": "input_text", "text": text}]
    bare.send(
        "conversation.item.create", item={"type": "message", "role": "user", "content": content}
    )


def test_the_greeting_is_said_once_and_joins_the_history():
    bare = greeted()
    bare.speak((GREETING, 100))
    bare.receive(Greet())
    assert recited(bare) == [GREETING]
    assert bare.port.requests[bare.last_reply_id].pronunciations == (("Nguyen", "win"),)
    bare.context.now_s = 1
    assert bare.next_history() == [("assistant", GREETING)]


def test_a_request_to_speak_first_gets_an_empty_response_after_the_greeting():
    bare = greeted()
    bare.send("response.create", response={"metadata": {"asked": "yes"}})
    bare.speak((GREETING, 100))
    answer = bare.all("response.done")[1]["response"]
    assert (answer["status"], answer["output"]) == ("completed", [])
    assert answer["metadata"] == {"asked": "yes"}
    assert recited(bare) == [GREETING]
    bare.send("response.create")
    assert recited(bare) == [GREETING, ""]


def test_a_question_that_is_typed_during_the_greeting_is_answered_after_it():
    bare = greeted()
    type_in(bare, "Are you open?")
    bare.send("response.create")
    bare.speak((GREETING, 100))
    assert recited(bare) == [GREETING, ""]
    assert bare.port.requests[bare.last_reply_id].history[-1] == Message("user", "Are you open?")


def test_a_text_waits_for_the_callers_turn_and_does_not_stand_for_its_answer():
    bare = BareSession({"type": "server_vad"})
    bare.insist()
    bare.receive(Say("One moment."))
    assert recited(bare) == []
    bare.quiet(30)
    bare.engine(Transcript(bare.port.committed[-1], "Is Friday free?", final=True))
    bare.speak(("One moment.", 100))
    assert recited(bare) == ["One moment.", ""]


def test_an_interruption_drops_the_texts_that_wait():
    bare = greeted()
    bare.receive(Say("One moment."))
    bare.send("response.cancel")
    assert recited(bare) == [GREETING] and not bare.session.is_replying


def test_a_model_that_reads_no_text_is_given_none():
    assert recited(greeted(info=dataclasses.replace(INFO, reads_text=False))) == []
