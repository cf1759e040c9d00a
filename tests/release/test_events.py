"""The events of each dialect, with their fields, and the error and close codes."""

import json
import struct

from tests.release.harness import TRANSCRIPTION, facts, flags, serve, speech_pcm

MANUAL = {"input": {"turn_detection": None}}
TOOL = {"type": "function", "name": "weather", "parameters": {"type": "object", "properties": {}}}
SECOND_OF_SILENCE = bytes(48_000)


def test_a_spoken_conversation(server, released):
    with server.call("model=gpt-realtime") as caller:
        caller.say(speech_pcm() + SECOND_OF_SILENCE)
        [reply] = caller.until("response.done")["response"]["output"]
        for verb, answer, fields in [
            ("truncate", "truncated", {"content_index": 0, "audio_end_ms": 200}),
            ("retrieve", "retrieved", {}),
            ("delete", "deleted", {}),
        ]:
            kinds = f"conversation.item.{verb}", f"conversation.item.{answer}"
            caller.ask(*kinds, item_id=reply["id"], **fields)
        caller.ask("input_audio_buffer.clear", "input_audio_buffer.cleared")
        caller.ask("output_audio_buffer.clear", "output_audio_buffer.cleared")
    released("spoken_conversation", caller.facts())


def test_text_tools_and_every_way_a_response_ends(server, released):
    with server.call() as caller:
        caller.update(output_modalities=["text"], tools=[TOOL])
        caller.type("sim:call")
        [call] = caller.respond()["output"]
        result = {"type": "function_call_output", "call_id": call["call_id"], "output": "sunny"}
        caller.ask("conversation.item.create", "conversation.item.done", item=result)
        caller.respond(metadata={"topic": "weather"})
        asked = caller.type("one two three")
        caller.respond(conversation="none", input=[{"type": "item_reference", "id": asked["id"]}])
        caller.respond(max_output_tokens=2)
        caller.respond(instructions="sim:fail")
        caller.ask("response.create", "response.created", response={"instructions": "sim:stall"})
        caller.ask("response.cancel", "response.done")
    released("text_and_tools", caller.facts())


def test_session_settings(server, released):
    hints = {"model": "whisper-1", "language": "de", "prompt": "Antiphon"}
    vad = {"type": "server_vad", "threshold": 0.6, "prefix_padding_ms": 200}
    vad |= {"silence_duration_ms": 700, "create_response": False, "interrupt_response": False}
    with server.call() as caller:
        caller.update(instructions="Be brief.", max_output_tokens=50, truncation="disabled")
        caller.update(tools=[TOOL], tool_choice="required", parallel_tool_calls=False)
        caller.update(audio={"output": {"voice": "marin", "speed": 1.25}})
        caller.update(audio={"input": {"transcription": hints}})
        caller.update(audio={"input": {"turn_detection": {"type": "semantic_vad"}}})
        rates = (8000, 16_000, 22_050, 32_000, 44_100, 48_000, 24_000)
        pcm = [{"type": "audio/pcm", "rate": rate} for rate in rates]
        for form in [{"type": "audio/pcmu"}, {"type": "audio/pcma"}, *pcm]:
            caller.update(audio={"input": {"format": form}, "output": {"format": form}})
        caller.update(audio={"input": {"turn_detection": vad | {"idle_timeout_ms": 5000}}})
        caller.say(6 * SECOND_OF_SILENCE)
        caller.until("input_audio_buffer.timeout_triggered")
    released("session_settings", caller.facts())


def test_a_transcription_session(server, released):
    with server.call("intent=transcription") as caller:
        caller.update(audio=MANUAL)
        caller.say(speech_pcm())
        caller.ask("input_audio_buffer.commit", f"{TRANSCRIPTION}.completed")
        caller.ask("response.create", "error")
    released("transcription_session", caller.facts())


def test_extensions(server, released):
    with server.call("extensions=1") as caller:
        caller.update(audio=MANUAL)
        caller.say(speech_pcm())
        done = caller.ask("input_audio_buffer.commit", "response.done", response_create=True)
        heard = {"response_id": done["response"]["id"], "played_ms": 400, "committed_ms": 200}
        caller.ask("playback.ack", "playback.acknowledged", **heard)
        caller.say(SECOND_OF_SILENCE)
        caller.ask("input_audio_buffer.commit", "response.listen", response_create=True)
        caller.send("session.event_ack", server_event_seq=done["server_event_seq"])
        caller.ask("session.heartbeat", "session.heartbeat_ack")
        caller.ask("session.close", "session.closed")
        assert caller.close_code() == 1000
    numbers = [event["server_event_seq"] for event in caller.events]
    assert numbers == list(range(1, len(numbers) + 1))
    released("extensions", caller.facts())


def test_vllms_dialect(server, released):
    with server.call() as caller:
        caller.send("session.update", model="voxtral")
        caller.send("input_audio_buffer.commit")
        caller.say(speech_pcm(16_000))
        assert caller.ask("input_audio_buffer.commit", "transcription.done", final=True)["text"]
        assert not caller.ask("input_audio_buffer.commit", "transcription.done", final=True)["text"]
        caller.ask("input_audio_buffer.append", "error", audio="?")
        caller.ask("response.create", "error")
    kinds = {event["type"] for event in caller.events}
    assert kinds == {"session.created", "transcription.delta", "transcription.done", "error"}
    released("vllm_dialect", caller.facts())


def test_the_duplex_dialect(server, released):
    with server.call("duplex=1") as caller:
        caller.update(output_audio_format="pcm_f32le", extra_body={"auto_response": True})
        caller.say(speech_pcm(), format="pcm16", sample_rate_hz=24_000)
        caller.ask("input_audio_buffer.commit", "response.done")
        caller.ask("audio.playback_ack", "playback.acknowledged", played_ms=200)
        caller.say(SECOND_OF_SILENCE)
        caller.ask("input.commit", "response.listen")
        caller.ask("response.create", "response.created", response={"instructions": "sim:stall"})
        caller.ask("response.create", "error")
        caller.ask("turn.signal", "response.done", event="barge_in")
        caller.ask("input_audio_buffer.commit", "error")
        caller.ask("conversation.item.delete", "error", item_id="none")
        caller.ask("push_text", "error", text="hello")
        caller.ask("session.update", "error", session={"input_audio_format": "mp3"})
        caller.ask("input_audio_buffer.append", "error", audio="AAA=", format="pcm_f32le")
        caller.ask("close_session", "session.closed")
        assert caller.close_code() == 1000
    released("duplex_dialect", caller.facts())


def event(kind, **fields):
    return json.dumps({"type": kind, "event_id": "mine", **fields})


def test_refused_events(server, released):
    item = {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Hi"}]}
    place = {"item_id": "none", "content_index": 0, "audio_end_ms": 0}
    mistakes = {
        "not JSON": "{",
        "not an object": "[]",
        "no type": "{}",
        "unknown type": event("no.such.event"),
        "nested too deep": event("session.update", session=json.loads("[" * 99 + "]" * 99)),
        "no audio": event("input_audio_buffer.append"),
        "bad base64": event("input_audio_buffer.append", audio="?"),
        "too much audio": event("input_audio_buffer.append", audio="A" * (20 * 2**20 + 8)),
        "wrong type": event("session.update", session={"instructions": 1}),
        "wrong value": event("session.update", session={"audio": {"output": {"speed": 9}}}),
        "beta field": event("session.update", session={"modalities": ["text"]}),
        "stored prompt": event("session.update", session={"prompt": {"id": "p"}}),
        "empty commit": event("input_audio_buffer.commit"),
        "nothing to cancel": event("response.cancel"),
        "same id": event("conversation.item.create", item=item | {"id": "taken"}),
        "no previous": event("conversation.item.create", item=item, previous_item_id="none"),
        "retrieve": event("conversation.item.retrieve", item_id="none"),
        "delete": event("conversation.item.delete", item_id="none"),
        "truncate": event("conversation.item.truncate", **place),
        "acknowledge": event("playback.ack", response_id="none", played_ms=0),
    }
    seen = set()
    with server.call() as caller:
        caller.type("sim:stall", id="taken")
        for name, text in mistakes.items():
            caller.socket.send(text)
            seen |= facts(name, caller.until("error")["error"])
        caller.ask("response.create", "response.created")
        seen |= facts("second response", caller.ask("response.create", "error")["error"])
        for _ in range(5):
            caller.send("response.create", response={"conversation": "none"})
        seen |= facts("fifth out of band", caller.until("error")["error"])
    released("refused_events", seen)


def test_a_message_past_the_limit_closes_the_socket(server):
    with server.call() as caller:
        caller.until("session.created")
        # Only the frame's header: closing on an unread body would reset the connection.
        caller.socket.socket.sendall(struct.pack("!BBQI", 0x81, 0xFF, 32 * 2**20 + 1, 0))
        assert caller.close_code() == 1009


def test_a_server_that_is_full_fails_a_turn_tires_and_stops(released):
    faults = json.dumps({"step_ms": 0, "fault": "no_final", "deadline_s": 0.1})
    settings = flags(engine="sim", sim_options=faults, port=0, max_sessions=2, idle_timeout=3)
    with serve(*settings, "--transcribe-only") as server, server.call() as idle:
        idle.until("session.created")
        with server.call() as busy:
            busy.update(audio=MANUAL)
            with server.call() as extra:
                assert extra.close_code() == 1013
            busy.say(speech_pcm())
            failed = busy.ask("input_audio_buffer.commit", f"{TRANSCRIPTION}.failed")
        assert idle.close_code() == 1000
        with server.call() as last:
            last.until("session.created")
            server.process.terminate()
            assert last.close_code() == 1012
        assert server.process.wait() == 0
    ends = facts("full", extra.events[-1]) | facts("idle", idle.events[1:])
    released("endings", ends | facts("failed turn", failed))
