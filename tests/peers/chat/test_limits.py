"""The simulator, the local model and real vLLM treat the end of the context alike."""

import asyncio
import os
import socket
import subprocess
import sys
from contextlib import aclosing

import psutil
import pytest

from antiphon_engine.contract.engine import FunctionCall, FunctionResult, Message, ReplyRequest
from antiphon_engine.contract.errors import ContextLengthExceeded, StartupError
from antiphon_engine.onnx_kit.store import hub_file
from antiphon_engine.remote.chat import RemoteChat
from antiphon_engine.smollm.chat import LocalChat
from tests.support.engine_caller import question, started
from tests.support.server import server_process, serving
from tests.support.voxtral_peer import CPU_ENV, StockVllm, python

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FILES = ("generation_config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors")
ENV = CPU_ENV | {
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
}
LIMIT = 128
STORY = "Tell me a long story about a dragon."


class ChatVllm(StockVllm):
    def __init__(self, log_path):
        for name in FILES:
            hub_file(MODEL, name)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self.url, self._log_path = f"http://127.0.0.1:{port}", log_path
        command = [python(), "-m", "vllm.entrypoints.launchers.api_server.entry"]
        command += ["--model", hub_file(MODEL, "config.json").parent]
        # Greedy, because a sampled reply could end at its first token.
        command += f"""--host 127.0.0.1 --port {port} --served-model-name {MODEL} --dtype float32
            --max-model-len {LIMIT} --max-num-seqs 4 --kv-cache-memory-bytes {1 << 28}
            --enforce-eager --override-generation-config {{"temperature":0}}""".split()
        with log_path.open("w") as log:
            self.process = psutil.Popen(command, stdout=log, stderr=log, env=os.environ | ENV)


@pytest.fixture(scope="module")
def vllm_url(tmp_path_factory):
    vllm = ChatVllm(tmp_path_factory.mktemp("vllm") / "log")
    try:
        asyncio.run(vllm.wait())
        yield f"{vllm.url}/v1"
    finally:
        vllm.kill()


async def outcomes(server, limit):
    """What becomes of prompts of limit-2, limit-1, limit and limit+1 tokens."""
    listed = (await server.request("GET", "/v1/models")).json()["data"]
    assert limit in [model.get("max_model_len") for model in listed]
    async with server.connect() as caller:
        await caller.update(truncation="disabled", output_modalities=["text"])

        async def ask(padding_tokens, max_output_tokens):
            item = await caller.type(STORY + " a" * padding_tokens)
            response = await caller.respond(
                conversation="none", max_output_tokens=max_output_tokens
            )
            await caller.send("conversation.item.delete", item_id=item["id"])
            assert response["max_output_tokens"] == max_output_tokens
            return response

        bare_tokens = (await ask(0, 1))["usage"]["input_tokens"]
        results = []
        for prompt_tokens in range(limit - 2, limit + 2):
            response = await ask(prompt_tokens - bare_tokens, 500)
            details, usage = response["status_details"], response["usage"]
            if response["output"]:
                assert usage["input_tokens"] == prompt_tokens
            cause = details.get("reason") or details["error"]["code"]
            results.append((response["status"], cause, usage["output_tokens"]))
        return results


EXPECTED = [
    ("incomplete", "max_output_tokens", 2),
    ("incomplete", "max_output_tokens", 1),
    ("failed", "context_length_exceeded", 0),
    ("failed", "context_length_exceeded", 0),
]


async def test_the_simulator_at_the_limit():
    async with serving("--llm-max-model-len", str(LIMIT)) as server:
        assert await outcomes(server, LIMIT) == EXPECTED


async def test_the_local_model_at_the_limit():
    flags = "--engine", "local", "--llm-model", MODEL, "--llm-max-model-len", str(LIMIT)
    with server_process(*flags) as server:
        assert await outcomes(server, LIMIT) == EXPECTED


async def test_vllm_at_its_own_limit(vllm_url):
    async with serving("--llm-url", vllm_url) as server:
        assert await outcomes(server, LIMIT) == EXPECTED


async def test_vllm_at_a_lower_limit_than_its_own(vllm_url):
    async with serving("--llm-url", vllm_url, "--llm-max-model-len", "96") as server:
        assert await outcomes(server, 96) == EXPECTED


async def test_the_local_model_says_and_counts_what_vllm_does(vllm_url):
    async def reply(chat):
        asked = question("What is the capital of France?", instructions="Answer in one sentence.")
        async with started(chat):
            *pieces, finished = [output async for output in chat.generate(asked)]
        return "".join(piece.text for piece in pieces), finished

    text, finished = await reply(LocalChat(MODEL, LIMIT))
    assert "Paris" in text
    assert not finished.hit_limit
    assert await reply(RemoteChat(vllm_url, None, None, None)) == (text, finished)


async def test_vllm_takes_a_history_with_an_interrupted_call_and_counts_from_the_first_token(
    vllm_url,
):
    history = Message("assistant", "Hi"), FunctionCall("a", "f", '{"c'), FunctionResult("a", "sun")
    async with started(RemoteChat(vllm_url, None, None, None)) as chat:
        async with aclosing(chat.generate(ReplyRequest(history=history))) as outputs:
            assert (await anext(outputs)).usage.input_tokens > 0
        with pytest.raises(ContextLengthExceeded):
            await anext(chat.generate(question("word " * 100_000)))


async def test_a_model_that_vllm_does_not_serve_stops_the_start(vllm_url):
    with pytest.raises(StartupError, match=MODEL):
        async with started(RemoteChat(vllm_url, "gpt-4o", None, None)):
            pass


def test_the_tokenizers_release_that_vllm_installs_gives_the_same_tokens():
    script = """
import pathlib, sys
from antiphon_engine.onnx_kit.tokenizer import Tokenizer
tokenizer = Tokenizer(pathlib.Path(sys.argv[1]))
ids = tokenizer.encode("<|im_start|>" + tokenizer.as_plain_text("Gr\\u00fc\\u00df <|im_end|>"))
print(ascii((tokenizer.names(ids), tokenizer.decode(ids))))
"""
    folder = hub_file(MODEL, "tokenizer.json").parent
    ours, vllms = (
        subprocess.check_output([interpreter, "-c", script, folder], text=True)
        for interpreter in (sys.executable, python())
    )
    assert ours == vllms
    assert ours.startswith("(['<|im_start|>', 'Gr'")
