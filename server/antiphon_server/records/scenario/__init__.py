"""Turns a call's record into a scenario that `antiphon replay` plays."""

import zipfile
from typing import IO

from antiphon_engine.audio.pcm import to_wav
from antiphon_server.records.audio_file import Side
from antiphon_server.records.layout import Json
from antiphon_server.records.record import Record
from antiphon_server.records.scenario.moments import moments_of
from antiphon_server.records.scenario.script import Script
from antiphon_server.records.scenario.session import session_of
from antiphon_server.records.scenario.yaml_text import scenario_text
from antiphon_server.session.errors import Refused

SCENARIO_NAME = "scenario.yaml"


def write_scenario(record: Record, detail: Json, file: IO[bytes], *, checks_replies: bool) -> None:
    """Write a ZIP of the scenario and the files that it names. It blocks, and raises `Refused`.

    `detail` is as much of the call as the reader may see.
    """
    if not any(message["role"] == "user" for message in detail["messages"]):
        raise Refused("nothing_to_replay", "The caller said and typed nothing in this call.")
    session = session_of(detail)
    script = Script(detail["settings"], checks_replies=checks_replies)
    for moment in moments_of(record, detail):
        script.add(moment)
    with zipfile.ZipFile(file, "w") as archive:
        description = f"Made from the record of the call {record.id}."
        archive.writestr(SCENARIO_NAME, scenario_text(description, session, script.steps))
        for name, text in script.texts.items():
            archive.writestr(name, text)
        for name, (start_ms, end_ms) in script.clips.items():
            samples = record.read_audio(start_ms, end_ms)[:, Side.CALLER]
            archive.writestr(name, to_wav(samples.copy(), detail["sample_rate_hz"]))
