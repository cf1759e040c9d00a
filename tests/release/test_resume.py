"""A session resumes by an event on a new socket, whichever process that socket reaches."""

import contextlib

import pytest

from tests.release.harness import TRANSCRIPTION, facts, speech_pcm

MANUAL = {"input": {"turn_detection": None, "format": {"type": "audio/pcm", "rate": 24_000}}}


def request(session_id, token, last_seq=1):
    return {
        "session_id": session_id,
        "resume_token": token,
        "last_received_server_event_seq": last_seq,
    }


@pytest.mark.parametrize("query", ["extensions=1&resume=1", "extensions=1", "duplex=1"])
def test_a_turn_survives_a_dropped_socket(either, released, query):
    dialect, audio = query.partition("=")[0], speech_pcm()
    with either.call(f"{dialect}=1") as first:
        first.update(audio=MANUAL)
        first.say(audio)
        whole = first.ask("input_audio_buffer.commit", f"{TRANSCRIPTION}.completed")
        first.say(audio[:30_001])
        first.ask("session.heartbeat", "session.heartbeat_ack")
        first.socket.close_socket()
    created = first.events[0]
    session_id, token = created["session"]["id"], created["resume_token"]
    with contextlib.ExitStack() as sockets:
        # Open together, so that they cannot both reach the worker that holds the session.
        second, third = (sockets.enter_context(either.call(query)) for _ in range(2))
        resumed = second.ask("session.resume", "session.resumed", **request(session_id, token))
        assert resumed["client_events_received"] == 5
        assert resumed["input_audio_bytes_received"] == len(audio) + 30_001
        assert [second.receive() for _ in first.events[1:]] == first.events[1:]

        again = request(session_id, resumed["resume_token"], first.events[-1]["server_event_seq"])
        third.ask("session.resume", "session.resumed", **again)
        assert second.close_code() == 4000
        third.say(audio[30_001:])
        rest = third.ask("input_audio_buffer.commit", f"{TRANSCRIPTION}.completed")
    assert rest["transcript"] == whole["transcript"] != ""
    released(f"resumed_{dialect}", facts("session.resumed", resumed))


def test_refused_resumes(either, released):
    seen = set()
    with either.call("extensions=1") as holder:
        created = holder.until("session.created")
        session_id, token = created["session"]["id"], created["resume_token"]
        for name, (kind, fields) in {
            "another event": ("session.heartbeat", {}),
            "wrong token": ("session.resume", request(session_id, "wrong")),
            "no such session": ("session.resume", request("sess_none", token)),
            "from the future": ("session.resume", request(session_id, token, 999)),
        }.items():
            with either.call("extensions=1&resume=1") as caller:
                seen |= facts(name, caller.ask(kind, "error", **fields)["error"])
                assert caller.close_code() == 1008
    released("refused_resumes", seen)
