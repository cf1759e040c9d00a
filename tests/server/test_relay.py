"""What the relay reads: session ids, first events and the ends of frames."""

import json

import pytest
from websockets.frames import Frame, Opcode
from websockets.protocol import Side

from antiphon_engine.contract.ids import new_id
from antiphon_server.hosting.frames import FirstMessageParser, take_whole_frames
from antiphon_server.hosting.owners import (
    SessionOwner,
    owner_to_resume,
    session_id_prefix,
    worker_named_in,
)


@pytest.mark.parametrize("replica", [None, "w1abcdef"])
@pytest.mark.parametrize("worker", [None, 0, 64])
def test_a_session_id_names_its_owner_and_a_relayed_handshake_its_worker(replica, worker):
    owner = SessionOwner(replica, worker)
    event = {"type": "session.resume", "session_id": new_id(session_id_prefix(owner))}
    assert owner_to_resume(event) == owner
    assert owner_to_resume(event | {"type": "session.update"}) is None
    assert worker_named_in(b"GET /v1/realtime?model=a%b HTTP/1.1\r\n\r\n" % owner.query) == worker


@pytest.mark.parametrize("session_id", [None, 7, ["sess_w1_00"], "sess_w1_00\r\nHost: a", ""])
def test_a_malformed_id_is_left_for_the_route_to_refuse(session_id):
    assert owner_to_resume({"type": "session.resume", "session_id": session_id}) is None


@pytest.mark.parametrize("size", [0, 125, 126, 65_535, 65_536])
def test_only_whole_frames_are_taken_wherever_the_bytes_are_cut(size):
    text = Frame(Opcode.TEXT, b"\x88" * size).serialize(mask=False)
    close = Frame(Opcode.CLOSE, b"\x03\xe8").serialize(mask=False)
    data = text + close
    for cut in (*range(min(12, len(text))), *range(len(text) - 1, len(data))):
        pending = bytearray(data[:cut])
        taken = text if cut >= len(text) else b""
        assert take_whole_frames(pending) == (taken, False)
        pending += data[cut:]
        assert take_whole_frames(pending) == (data[len(taken) :], True)
        assert not pending


def from_caller(opcode, payload):
    return Frame(opcode, payload).serialize(mask=True)


def test_only_the_first_event_is_reported_and_every_byte_is_kept():
    events = [from_caller(Opcode.TEXT, json.dumps({"n": n}).encode()) for n in (1, 2)]
    data, opening = (
        from_caller(Opcode.PING, b"{}") + b"".join(events),
        FirstMessageParser(Side.SERVER),
    )
    found = [opening.feed(data[i : i + 1]) for i in range(len(data))]
    assert [event for event in found if event] == [{"n": 1}]
    assert opening.received == data


@pytest.mark.parametrize(
    "first", [b"[1]", b"not json", b"\xff", b" " * 300_000 + b'{"n": 1}'], ids=len
)
def test_a_first_message_that_is_no_small_event_ends_the_search(first):
    opening = FirstMessageParser(Side.SERVER)
    assert not opening.feed(from_caller(Opcode.TEXT, first))
    assert not opening.feed(from_caller(Opcode.TEXT, b'{"n": 2}'))


def test_endless_pings_are_not_kept():
    opening = FirstMessageParser(Side.SERVER)
    for _ in range(30):
        opening.feed(from_caller(Opcode.PING, bytes(100)) * 100)
    assert opening.received is None
