"""Checks the server's standard events against the `openai` SDK's own types."""

import copy

from openai.types.realtime import RealtimeServerEvent
from pydantic import TypeAdapter

EXTENSIONS = {
    "input_audio_buffer.overlap_dismissed",
    "input_audio_buffer.overlap_started",
    "output_audio_buffer.queued",
    "playback.acknowledged",
    "response.listen",
    "session.closed",
    "session.fields_ignored",
    "session.heartbeat_ack",
    "session.resumed",
}
_SERVER_EVENT = TypeAdapter(RealtimeServerEvent)


def check_server_event(event):
    if event["type"] in EXTENSIONS:
        return
    if holder := next((key for key in ("session", "response") if key in event), None):
        event = copy.deepcopy(event)
        # The types allow only 24 kHz. Another rate is echoed only to a client that asked for it.
        for side in event[holder]["audio"].values():
            if "rate" in side["format"]:
                side["format"]["rate"] = 24000
    _SERVER_EVENT.validate_python(event, strict=True)
