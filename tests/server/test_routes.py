"""`/v1/models/{id}`, and the routes of OpenAI's that are not served."""

import openai
import pytest
from websockets.asyncio.client import connect
from websockets.exceptions import InvalidStatus

from tests.support.server import serving


async def test_the_sdk_retrieves_each_model():
    async with (
        serving() as server,
        openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="unused") as sdk,
    ):
        listed = (await sdk.models.list()).data
        assert [await sdk.models.retrieve(model.id) for model in listed] == listed != []
        assert (await sdk.models.retrieve("gpt-realtime")).id == "gpt-realtime"
        with pytest.raises(openai.NotFoundError, match="no such model"):
            await sdk.models.retrieve("some/other")


async def test_a_route_that_is_not_served_gives_its_reason():
    async with serving() as server:
        for method, path, reason in [
            ("POST", "audio/translations", "Translation is not"),
            ("POST", "audio/voices", "Custom voices"),
            ("DELETE", "audio/voice_consents/cons_1", "Custom voices"),
            ("POST", "realtime/sessions", "client_secrets"),
            ("POST", "realtime/transcription_sessions", "client_secrets"),
            ("POST", "realtime/translations/client_secrets", "Translation sessions"),
            ("POST", "chat/completions", "no POST route"),
            ("GET", "audio/speech", "no GET route"),
        ]:
            answer = await server.request(method, f"/v1/{path}")
            assert answer.is_client_error and reason in answer.json()["error"]["message"], path
        with pytest.raises(InvalidStatus) as refused:
            await connect(f"{server.socket_url()}/translations", proxy=None)
        assert b"Translation sessions" in refused.value.response.body
