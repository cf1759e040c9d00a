"""`antiphon bench --dialect vllm` against vLLM's own server."""

import json

from tests.support.command import child
from tests.support.voxtral_peer import StockVllm


async def test_every_turn_on_one_socket_is_timed(tmp_path):
    stock, saved = StockVllm(320, tmp_path / "log"), tmp_path / "run.json"
    try:
        await stock.wait()
        # Long enough for the first caller to have a second turn.
        flags = ("--dialect", "vllm", "--streams", 1, "--seconds", 30, "--json", saved)
        ran = child("bench", "--url", stock.url, *flags)
    finally:
        stock.kill()
    assert ran.code == 0, ran
    [level] = json.loads(saved.read_text())["levels"]
    assert level["failed_streams"] == 0 and level["turns"] >= 2, ran.out
