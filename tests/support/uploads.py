"""Sends files to `POST /v1/audio/transcriptions`."""

import asyncio
import contextlib
import io
import json

import httpx
import openai
import soundfile

from antiphon_engine.audio.pcm import join
from tests.support.channels import laid_out
from tests.support.sim_speech import silence, speech, words
from tests.support.spies import before_listening

PATH = "/v1/audio/transcriptions"
FIRST, SECOND = words(4), words(5, start=20)
BOTH = f"{FIRST} {SECOND}"
# Speech from 1.0 to 2.6 s, and from 4.6 to 6.6 s.
TWO_TURNS = join([silence(1), speech(FIRST), silence(2), speech(SECOND), silence(1)])
# Each speaker starts 0.8 s before the other has finished.
CALL_TURNS = words(6), words(7, start=20), words(5, start=40)
CALL = laid_out({4: speech(CALL_TURNS[1])}, {2.4: speech(CALL_TURNS[0]), 6: speech(CALL_TURNS[2])})


def sim(**options):
    return "--sim-options", json.dumps({"step_ms": 0, **options})


def file_of(samples, kind="WAV"):
    file = io.BytesIO()
    soundfile.write(file, samples, 16_000, format=kind)
    return file.getvalue()


async def upload(server, samples=TWO_TURNS, *, data=None, headers=None, **fields):
    files = {"file": ("speech.wav", file_of(samples) if data is None else data)}
    return await server.request("POST", PATH, files=files, data=fields, headers=headers)


def refusal(response):
    return response.status_code, response.json()["error"]["code"]


def sdk(server):
    return openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0)


def form_of(samples, kind="WAV", **fields):
    files = {"file": ("speech.wav", file_of(samples, kind))}
    request = httpx.Request("POST", "http://127.0.0.1", files=files, data=fields)
    return {"Content-Type": request.headers["Content-Type"]}, request.read()


@contextlib.asynccontextmanager
async def raw_request(server, headers, body=b""):
    reader, writer = await asyncio.open_connection("127.0.0.1", server.port)
    head = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    writer.write(f"POST {PATH} HTTP/1.1\r\nHost: localhost\r\n{head}\r\n".encode() + body)
    try:
        yield reader
    finally:
        writer.close()


def first_turn(server):
    """An event that is set when the engine is given a turn."""
    began = asyncio.Event()
    before_listening(server.service.engine, lambda *_: began.set())
    return began
