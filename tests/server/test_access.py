"""Keys, client secrets, and the checks that keep other sites' pages out."""

import asyncio
import random
import time

import pytest
from openai import AsyncOpenAI
from websockets.exceptions import InvalidStatus

from antiphon_server.http.client_secrets import ClientSecrets, Grant
from tests.support.server import serving

KEY = "correct-horse"
KEYED = ("--api-key", KEY)
SECRETS = "/v1/realtime/client_secrets"


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


def subprotocols(key):
    return ["realtime", f"openai-insecure-api-key.{key}"]


async def handshake_status(server, **options):
    try:
        async with server.connect(**options):
            return 101
    except InvalidStatus as refused:
        return refused.response.status_code


async def test_the_key_is_taken_as_a_header_or_a_subprotocol():
    async with serving(*KEYED) as server:
        assert await handshake_status(server, headers=bearer(KEY)) == 101
        async with server.connect(subprotocols=subprotocols(KEY)) as caller:
            assert caller.socket.subprotocol == "realtime"
        for wrong in (None, bearer("wrong"), bearer(KEY[:-1]), bearer("ek_x.y")):
            assert await handshake_status(server, headers=wrong) == 401
        assert await handshake_status(server, subprotocols=subprotocols("wrong")) == 401


async def test_every_route_but_health_needs_the_key():
    async with serving(*KEYED) as server:
        assert (await server.request("GET", "/health")).status_code == 200
        for method, path in (("GET", "/v1/models"), ("GET", "/metrics"), ("POST", SECRETS)):
            refused = await server.request(method, path, headers={"Authorization": b"Bearer \xe9"})
            assert (refused.status_code, refused.json()["error"]["code"]) == (
                401,
                "invalid_api_key",
            )
            assert (await server.request(method, path, headers=bearer(KEY))).status_code == 200


async def test_a_secret_from_the_sdk_opens_its_session_on_another_server_and_nothing_else():
    instructions = random.Random(0).randbytes(10_000).hex()
    async with serving(*KEYED) as issuer, serving(*KEYED) as other:
        async with AsyncOpenAI(base_url=f"{issuer.url}/v1", api_key=KEY) as client:
            secret = await client.realtime.client_secrets.create(
                expires_after={"anchor": "created_at", "seconds": 60},
                session={"type": "realtime", "instructions": instructions},
            )
        assert secret.value.startswith("ek_")
        assert secret.expires_at == pytest.approx(time.time() + 60, abs=30)
        async with other.connect(subprotocols=subprotocols(secret.value)) as caller:
            assert caller.events[0]["session"]["instructions"] == instructions
        assert (
            await other.request("POST", SECRETS, headers=bearer(secret.value))
        ).status_code == 401


async def test_expired_altered_and_foreign_secrets_are_refused():
    later = Grant(int(time.time()) + 600, {})
    good = ClientSecrets(KEY, "default").issue(later)
    async with serving(*KEYED) as server:
        assert await handshake_status(server, headers=bearer(good)) == 101
        for bad in (
            ClientSecrets(KEY, "default").issue(Grant(int(time.time()) - 1, {})),
            ClientSecrets("another key", "default").issue(later),
            good.replace("ek_", "ek_A"),
        ):
            assert await handshake_status(server, headers=bearer(bad)) == 401


@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"expires_after": {"seconds": 1}}, "expires_after.seconds"),
        ({"session": {"tools": 3}}, "session.tools"),
        ({"session": {"instructions": random.Random(0).randbytes(90_000).hex()}}, "session"),
    ],
    ids=["expiry", "field", "size"],
)
async def test_a_bad_request_for_a_secret_names_the_field(body, param):
    async with serving() as server:
        response = await server.request("POST", SECRETS, json=body)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)


async def test_without_a_key_only_our_own_page_and_named_origins_get_in():
    async with serving("--allow-origin", "http://localhost:3000/") as server:
        for origin, status in (
            (server.url, 101),
            ("http://localhost:3000", 101),
            ("http://localhost:3001", 403),
            ("https://site.example", 403),
            ("null", 403),
        ):
            assert await handshake_status(server, headers={"Origin": origin}) == status, origin
        allowed = await server.request("POST", SECRETS, headers={"Origin": "http://localhost:3000"})
        assert allowed.headers["access-control-allow-origin"] == "http://localhost:3000"


async def test_without_a_key_a_rebound_host_name_is_refused():
    async with serving("--allow-host", "speech") as server:
        hosts = {"localhost:1": 200, "[::1]:1": 200, "speech": 200, "site.example": 403, "[": 403}
        responses = await asyncio.gather(
            *(server.request("GET", "/v1/models", headers={"Host": host}) for host in hosts)
        )
    assert [response.status_code for response in responses] == list(hosts.values())


async def test_each_way_in_counts_a_wrong_key_once():
    async with serving(*KEYED) as server:
        for query in ({}, {"call_id": "rtc_1"}):
            assert await handshake_status(server, **query) == 401
        for path in (SECRETS, "/v1/realtime/calls"):
            assert (await server.request("POST", path)).status_code == 401
        assert await handshake_status(server, headers=bearer(KEY), call_id="rtc_1") == 404
        read = server.service.metrics.registry.get_sample_value
        assert read("antiphon_refusals_total", {"reason": "invalid_api_key"}) == 4
        assert read("antiphon_refusals_total", {"reason": "call_not_found"}) == 1
