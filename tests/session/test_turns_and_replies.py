"""Races between the caller, turn detection and the engine, each in a fixed order."""

import numpy as np
import pytest

from antiphon_engine.audio.vad import FRAME_SAMPLES
from antiphon_engine.contract.engine import (
    Draft,
    Failed,
    ReplyAudio,
    ReplyDeclined,
    ReplyEnded,
    ReplyStarted,
    Transcript,
)
from antiphon_engine.contract.turn_audio import Pause, PauseHint
from antiphon_server.session.commands import AppendAudio
from antiphon_server.session.errors import Refused
from antiphon_server.session.inputs import Drain, SpeechScores
from antiphon_server.session.limits import MAX_HISTORY_ITEMS
from antiphon_server.turn_taking.end_of_turn import SEMANTIC_WAITS_MS
from tests.support.bare_session import BareSession

VAD = {"type": "server_vad"}


def detected_turn(bare, text=None):
    bare.insist()
    bare.quiet(20)
    if text is not None:
        bare.engine(Transcript(bare.port.committed[-1], text, final=True))


def draft(bare, text):
    turn_id = bare.port.opened[-1]
    bare.engine(Draft(turn_id, text, len(bare.port.audio_of(turn_id))))


def statuses(bare):
    return [event["response"]["status"] for event in bare.all("response.done")]


def test_transcripts_keep_their_order_when_the_engine_does_not():
    bare = BareSession()
    for _ in range(2):
        bare.sound(3)
        bare.send("input_audio_buffer.commit")
    first, second = bare.port.committed
    bare.engine(Transcript(second, "b", final=True), Transcript(first, "a"))
    bare.engine(Failed("boom", "Boom.", turn_id=first), Transcript(first, "late", final=True))
    seen = [(e["type"].rpartition(".")[2], e["item_id"]) for e in bare.events[-4:]]
    assert seen == [("delta", first), ("failed", first), ("delta", second), ("completed", second)]


def test_a_manual_turn_that_fails_is_reported_at_once_and_what_follows_is_heard():
    bare, data = BareSession(), np.arange(1000, dtype=np.int16).tobytes()
    bare.append(data[:601])
    bare.engine(Failed("boom", "Boom.", turn_id=bare.port.opened[0]))
    assert len(bare.all("transcription.failed")) == 1
    bare.append(data[601:])
    bare.send("input_audio_buffer.commit")
    assert bare.port.audio_of(bare.port.committed[1]).tolist() == list(range(300, 1000))


def test_a_commit_that_crosses_the_servers_makes_no_second_turn():
    bare = BareSession(VAD)
    detected_turn(bare)
    bare.send("input_audio_buffer.commit")
    assert len(bare.all("input_audio_buffer.committed")) == 1
    assert bare.session.pending_bytes == 0


def test_scores_that_arrive_after_the_server_has_committed_are_dropped():
    bare = BareSession(VAD)
    bare.sound(10)
    bare.session.receive(AppendAudio(bytes(4096)), 0)
    bare.receive(Drain(commits_open_turn=True))
    bare.receive(SpeechScores([1.0] * 4))
    assert len(bare.port.audio_of(bare.port.committed[0])) == 14 * 512
    assert bare.port.opened == bare.port.committed


def test_a_turn_that_ends_before_a_slow_reply_begins_is_still_answered():
    bare = BareSession(VAD | {"interrupt_response": False})
    detected_turn(bare, "First.")
    detected_turn(bare, "Second.")
    bare.speak(("One.", 100))
    history = bare.port.requests[bare.last_reply_id].history
    assert [entry.text for entry in history] == ["First.", "One.", "Second."]


def test_references_cannot_multiply_an_item_past_the_history_limit():
    bare = BareSession()
    content = [{"type": "input_text", "text": "x" * 100_000}]
    item = {"id": "big", "type": "message", "role": "user", "content": content}
    bare.send("conversation.item.create", item=item)
    with pytest.raises(Refused, match="at most"):
        references = [{"type": "item_reference", "id": "big"}] * 81
        bare.send("response.create", response={"input": references})


def test_a_response_waits_for_the_transcript():
    bare = BareSession()
    bare.sound(3)
    bare.send("input_audio_buffer.commit")
    bare.send("response.create")
    assert bare.port.requests == {}
    bare.engine(Transcript(bare.port.committed[0], "Hello.", final=True))
    assert bare.port.requests[bare.last_reply_id].history[-1].text == "Hello."


def test_a_response_cancelled_before_it_opens_still_gets_its_done():
    bare = BareSession()
    bare.send("response.create")
    bare.send("response.cancel")
    bare.send("response.cancel")
    assert [event["type"] for event in bare.events] == ["response.created", "response.done"]


def test_a_second_response_is_refused_with_openais_code():
    bare = BareSession()
    bare.send("response.create")
    with pytest.raises(Refused) as refusal:
        bare.send("response.create")
    assert refusal.value.code == "conversation_already_has_active_response"


def test_barge_in_cancels_the_reply_and_nothing_of_it_follows():
    bare = BareSession(VAD)
    detected_turn(bare, "Talk.")
    reply_id = bare.speak(("Well then.", 1000), end=False)
    bare.insist()
    bare.engine(ReplyAudio(reply_id, np.ones(2400, np.int16)), ReplyEnded(reply_id))
    done = bare.events[-1]["response"]
    assert done["status_details"] == {"type": "cancelled", "reason": "turn_detected"}
    assert done["usage"]["output_tokens"] == 3
    assert bare.port.cancelled == [reply_id]
    assert len(bare.all("response.output_audio.delta")) == 1


def test_speech_before_the_reply_opens_gives_one_answer_to_both_turns():
    bare = BareSession(VAD)
    detected_turn(bare, "First.")
    detected_turn(bare, "Second.")
    bare.speak(("Both.", 100))
    assert statuses(bare) == ["completed"]
    assert [entry.text for entry in bare.port.requests[bare.last_reply_id].history] == [
        "First.",
        "Second.",
    ]


def test_without_interruption_the_next_answer_waits_its_turn():
    bare = BareSession(VAD | {"interrupt_response": False})
    detected_turn(bare, "First.")
    reply_id = bare.speak(("One.", 100), end=False)
    detected_turn(bare, "Second.")
    assert len(bare.port.requests) == 1
    bare.engine(ReplyEnded(reply_id))
    assert len(bare.port.requests) == 2


def test_a_turn_with_no_words_gets_no_answer():
    bare = BareSession(VAD)
    detected_turn(bare, "")
    assert bare.port.requests == {}
    assert bare.session.at_rest


def test_the_clients_request_replaces_one_that_it_has_not_seen():
    bare = BareSession(VAD)
    detected_turn(bare, "Hello.")
    bare.send("response.create", response={"metadata": {"mine": "yes"}})
    bare.speak(("Hi.", 100))
    (created,) = bare.all("response.created")
    assert created["response"]["metadata"] == {"mine": "yes"}


def test_a_reply_is_begun_in_the_pause_and_shown_only_at_the_end():
    bare = BareSession(VAD)
    bare.sound(10)
    bare.quiet(7)
    draft(bare, "Hello.")
    assert bare.port.requests == {}
    bare.quiet(10)
    bare.engine(Transcript(bare.port.committed[0], "Hello.", final=True))
    assert bare.port.speculations == [bare.port.requests[bare.last_reply_id]]


def test_a_speculative_reply_is_dropped_when_speech_resumes():
    bare = BareSession(VAD)
    bare.sound(10)
    bare.quiet(7)
    draft(bare, "Hello")
    bare.sound(2)
    assert bare.port.speculations[-1] is None
    assert bare.port.committed == []


@pytest.mark.parametrize("draft_is_late", [False, True])
def test_semantic_turns_do_not_depend_on_when_the_draft_comes(draft_is_late):
    ends_ms = []
    for text in ("It is done.", "It is the"):
        bare = BareSession({"type": "semantic_vad"})
        bare.sound(10)
        bare.quiet(300 if draft_is_late else 7)
        assert bare.session.takes_input != draft_is_late
        draft(bare, text)
        bare.quiet(300)
        ends_ms += [event["audio_end_ms"] - 320 for event in bare.all("speech_stopped")]
    finished_ms, unfinished_ms = SEMANTIC_WAITS_MS["auto"]
    assert ends_ms == [pytest.approx(finished_ms, abs=31), pytest.approx(unfinished_ms, abs=31)]
    assert finished_ms < 500 < unfinished_ms


@pytest.mark.parametrize(
    ("extensions", "kinds"),
    [(False, ["response.created", "response.done"]), (True, ["response.listen"])],
)
def test_a_model_that_listens_resolves_the_request(extensions, kinds):
    bare = BareSession(extensions=extensions)
    bare.send("response.create")
    bare.engine(ReplyDeclined(bare.last_reply_id))
    assert [event["type"] for event in bare.events] == kinds
    assert bare.session.at_rest


@pytest.mark.parametrize(("transcription", "transcripts"), [({}, 1), (None, 0)])
def test_an_idle_timeout_has_a_transcript_only_where_they_are_on(transcription, transcripts):
    bare = BareSession(VAD | {"idle_timeout_ms": 100})
    bare.update(transcription=transcription)
    bare.quiet(4)
    assert len(bare.all("timeout_triggered")) == 1
    assert len(bare.all("transcription.completed")) == transcripts


def test_semantic_vad_has_an_idle_timeout_too():
    bare = BareSession({"type": "semantic_vad", "idle_timeout_ms": 100})
    bare.quiet(4)
    assert len(bare.all("timeout_triggered")) == len(bare.port.requests) == 1


def test_a_date_with_a_pause_before_its_year_is_one_turn():
    bare = BareSession({"type": "semantic_vad"})
    bare.send("response.create")
    bare.speak(("What is your date of birth?", 10))
    bare.context.now_s = 1
    for text in ("March third.", "March third, nineteen eighty-four."):
        assert not bare.port.committed
        bare.sound(10)
        bare.quiet(22)
        draft(bare, text)
    assert len(bare.port.committed) == 1


def test_a_model_that_speaks_first_answers_the_waiting_request():
    bare = BareSession()
    bare.sound(3)
    bare.send("input_audio_buffer.commit")
    bare.send("response.create", response={"metadata": {"mine": "yes"}})
    bare.engine(ReplyStarted("resp_own"), ReplyEnded("resp_own"))
    bare.engine(Transcript(bare.port.committed[0], "Hello.", final=True))
    (done,) = bare.all("response.done")
    assert (done["response"]["id"], done["response"]["metadata"]) == ("resp_own", {"mine": "yes"})
    assert bare.port.requests == {}


def test_a_fatal_failure_ends_the_open_turn_and_the_response():
    bare = BareSession()
    bare.send("response.create")
    bare.sound(3)
    bare.engine(Failed("gone", "Gone.", fatal=True))
    assert len(bare.all("transcription.failed")) == 1
    assert statuses(bare) == ["failed"]
    assert bare.events[-1]["error"]["code"] == "gone"


def test_history_is_bounded_and_system_messages_stay():
    bare = BareSession()
    for index in range(MAX_HISTORY_ITEMS + 2):
        content = [{"type": "input_text", "text": str(index)}]
        item = {"type": "message", "role": "user" if index else "system", "content": content}
        bare.send("conversation.item.create", item=item)
    history = bare.next_history()
    assert len(history) == MAX_HISTORY_ITEMS
    assert history[:2] == [("system", "0"), ("user", "3")]


def test_the_first_frame_of_each_silence_is_followed_by_a_hint_of_its_pause():
    bare = BareSession(VAD)
    for speech_frames, silent_frames in ((5, 3), (4, 8)):
        bare.sound(speech_frames)
        bare.quiet(silent_frames)
    frames, marks = 0, []
    for item in bare.port.inputs[bare.port.opened[0]]:
        if isinstance(item, np.ndarray):
            frames += len(item) // FRAME_SAMPLES
        else:
            marks.append((type(item), frames))
    assert marks == [(PauseHint, 6), (PauseHint, 13), (Pause, 18)]
