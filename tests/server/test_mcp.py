"""MCP tools as a client sees them, against a real MCP server. Each event is validated."""

import asyncio
import contextlib
import gzip
import json
import logging

import pytest
from starlette.responses import RedirectResponse, Response

from tests.support.mcp_server import mcp_server
from tests.support.polling import until
from tests.support.server import DEADLINE_S, INSTANT, serving

TOKEN, API_KEY = "token-0123456789", "key-9876543210"
LISTED = ("mcp_list_tools.completed", "mcp_list_tools.failed")
ENDED = ("response.mcp_call.completed", "response.mcp_call.failed")


@contextlib.asynccontextmanager
async def calling(clinic, *flags, **timeouts):
    async with serving(*INSTANT, "--mcp-servers", clinic.url, *flags, **timeouts) as server:
        async with server.connect(turn_detection=None) as caller:
            caller.server = server
            await caller.update(output_modalities=["text"])
            yield caller


async def listing(caller, tool):
    await caller.update(tools=[tool])
    await caller.until(*LISTED)
    return (await caller.until("conversation.item.done"))["item"]


async def order(caller, name, **arguments):
    await caller.type(f"{name} {json.dumps(arguments)}")
    return await caller.respond()


async def ended(caller):
    await caller.until(*ENDED)
    return (await caller.until("conversation.item.done"))["item"]


async def call(caller, name, **arguments):
    await order(caller, name, **arguments)
    return await ended(caller)


async def eventually(condition):
    async def check():
        return condition()

    await until(check, DEADLINE_S)


def text_of(response):
    return response["output"][0]["content"][0]["text"]


@pytest.mark.parametrize("is_legacy", [False, True])
async def test_a_call_has_openais_events_and_the_client_asks_for_the_reply(is_legacy):
    async with mcp_server(is_legacy=is_legacy) as clinic, calling(clinic) as caller:
        listed = await listing(caller, clinic.tool(allowed_tools={"read_only": True}))
        [hours] = listed["tools"]
        assert (hours["name"], hours["description"]) == ("hours", "When the clinic is open.")
        assert hours["input_schema"]["required"] == ["day"]

        item = await call(caller, "hours", day="Monday")
        kinds = [event["type"] for event in caller.events]
        assert list(dict.fromkeys(kinds[kinds.index("response.created") :])) == [
            "response.created",
            "response.output_item.added",
            "conversation.item.added",
            "response.mcp_call_arguments.delta",
            "response.mcp_call_arguments.done",
            "response.mcp_call.in_progress",
            "response.done",
            "response.mcp_call.completed",
            "response.output_item.done",
            "conversation.item.done",
        ]
        assert (item["output"], item["error"]) == ("Open from nine on Monday.", None)
        assert json.loads(item["arguments"]) == {"day": "Monday"}
        assert text_of(await caller.respond()) == "The tool said: Open from nine on Monday."
        assert len(caller.all("response.created")) == 2
        assert any("mcp-session-id" in headers for *_, headers in clinic.requests) == is_legacy
        assert await caller.server.metric("antiphon_tool_calls_total", status="completed") == 1
        assert await caller.server.metric("antiphon_tool_call_seconds_count") == 1


async def test_a_response_brings_its_own_server_and_a_label_recalls_it():
    async with mcp_server() as clinic, calling(clinic) as caller:
        await caller.type("Tuesday")
        choice = {"type": "mcp", "server_label": "clinic", "name": "book"}
        for tool in (clinic.tool(), {"type": "mcp", "server_label": "clinic"}):
            await caller.respond(tools=[tool], tool_choice=choice, conversation="none")
            await caller.until("response.mcp_call.completed")
        assert clinic.booked == ["Tuesday", "Tuesday"]
        assert len(caller.all("mcp_list_tools.completed")) == 1
        assert text_of(await order(caller, "book")).startswith("You said")


async def test_a_call_runs_only_once_it_is_approved():
    async with mcp_server() as clinic, calling(clinic) as caller:
        await listing(caller, clinic.tool(require_approval="always"))
        for day, approve in (("Monday", False), ("Friday", True)):
            await order(caller, "book", day=day)
            request = caller.all("conversation.item.done")[-1]["item"]
            assert (request["type"], request["name"]) == ("mcp_approval_request", "book")
            answer = {"approval_request_id": request["id"], "approve": approve, "reason": "Busy."}
            answer |= {"type": "mcp_approval_response"}
            await caller.send("conversation.item.create", item=answer)
            item = await ended(caller)
            assert item["approval_request_id"] == request["id"]
            assert ("Busy." in text_of(await caller.respond())) != approve
            await caller.send("conversation.item.create", item=answer | {"approve": True})
            assert (await caller.until("error"))["error"]["param"] == "item.approval_request_id"
        assert clinic.booked == ["Friday"]


async def test_only_the_listed_address_is_reached_however_it_is_spelled():
    async with mcp_server() as clinic, calling(clinic) as caller:
        origin = clinic.url.removesuffix("/mcp")
        for url in (f"{clinic.url}/", f"{clinic.url}2", f"{clinic.url}/../x", f"{clinic.url}?a=b"):
            await caller.send("session.update", session={"tools": [clinic.tool(server_url=url)]})
            assert (await caller.until("error"))["error"]["code"] == "mcp_server_not_allowed"
        for fields, cause in (
            ({"server_url": f"{origin}@127.0.0.1:{clinic.port}/mcp"}, "user name"),
            ({"server_url": "stdio:clinic"}, "an address such as"),
            ({"server_url": None, "command": "clinic"}, "no earlier server"),
            ({"connector_id": "connector_gmail"}, "only at OpenAI"),
            ({"headers": {"Host": "other"}}, "cannot be set"),
            ({"headers": {"X-Team": "a\r\nb: c"}}, "one line"),
            ({"authorization": "a", "headers": {"authorization": "b"}}, "either"),
        ):
            await caller.send("response.create", response={"tools": [clinic.tool(**fields)]})
            assert cause in (await caller.until("error"))["error"]["message"]
        await caller.send("session.update", session={"tools": [clinic.tool(), clinic.tool()]})
        assert "of its own" in (await caller.until("error"))["error"]["message"]
        body = {"session": {"tools": [clinic.tool(server_url=origin)]}}
        minted = await caller.server.request("POST", "/v1/realtime/client_secrets", json=body)
        assert minted.json()["error"]["code"] == "mcp_server_not_allowed"
        assert not clinic.requests
        spelled = f"{origin.upper()}/x/../%6dcp#part"
        assert (await listing(caller, clinic.tool(server_url=spelled)))["tools"]
        assert {path for _, path, _ in clinic.requests} == {"/mcp"}


async def test_a_listing_that_fails_says_why_and_can_be_asked_for_again():
    squeezed = Response(gzip.compress(b"{}"), headers={"Content-Encoding": "gzip"})
    async with mcp_server(extra_tools=124) as clinic, calling(clinic) as caller:
        for answer, code, cause in (
            (RedirectResponse("/elsewhere", 307), 307, "redirect"),
            (Response(status_code=401), 401, "HTTP 401"),
            (squeezed, 502, "compressed"),
            (None, -32603, "over 128 tools"),
        ):
            clinic.answer = answer
            error = (await listing(caller, clinic.tool()))["error"]
            assert error["code"] == code and cause in error["message"]
        assert {path for _, path, _ in clinic.requests} == {"/mcp"}
        assert text_of(await order(caller, "book")).startswith("You said")
        assert len((await listing(caller, clinic.tool(allowed_tools=["book"])))["tools"]) == 1
        assert await caller.server.metric("antiphon_tool_listings_total", status="failed") == 4


@pytest.mark.parametrize("options", [{"is_legacy": True}, {"json_response": True}])
async def test_a_call_is_bounded_and_the_connection_outlives_its_failure(options):
    async with mcp_server(**options) as clinic:
        async with calling(clinic, "--tool-result-chars", "99") as caller:
            await listing(caller, clinic.tool())
            error = (await call(caller, "broken"))["error"]
            assert error["type"] == "tool_execution_error" and "locked" in error["message"]
            cut = (await call(caller, "filler", chars=5000))["output"]
            assert cut == "x" * 99 + "\n(Cut short: 4901 more characters followed.)"
            assert "1 MiB" in (await call(caller, "filler", chars=2 << 20))["error"]["message"]
            assert (await call(caller, "filler", chars=99))["output"] == "x" * 99


@pytest.mark.long
async def test_a_call_that_passes_its_deadline_is_cancelled_at_the_server():
    async with mcp_server() as clinic, calling(clinic, "--tool-timeout", "3") as caller:
        await listing(caller, clinic.tool())
        clinic.may_book.clear()
        error = (await call(caller, "book", day="Monday"))["error"]
        assert error["code"] == 504
        assert error["message"].endswith("in 3 s. It is not known whether the tool has acted.")
        await eventually(lambda: clinic.cancelled == ["Monday"])


async def test_a_session_outlives_a_restart_of_its_mcp_server():
    async with contextlib.AsyncExitStack() as stack:
        async with mcp_server(is_legacy=True) as clinic:
            caller = await stack.enter_async_context(calling(clinic))
            await listing(caller, clinic.tool())
        assert (await call(caller, "book", day="Monday"))["error"]["code"] == 503
        async with mcp_server(clinic.port, is_legacy=True) as restarted:
            assert (await call(caller, "book", day="Friday"))["output"] == "Booked for Friday."
            assert restarted.booked == ["Friday"]


async def test_a_call_outlives_its_caller_and_then_nothing_is_left():
    async with mcp_server(is_legacy=True) as clinic, calling(clinic) as caller:
        await listing(caller, clinic.tool())
        clinic.may_book.clear()
        await order(caller, "book", day="Monday")
        await clinic.booking.wait()
        await caller.socket.close()
        await eventually(lambda: caller.server.service.open_sessions == 0)
        clinic.may_book.set()
        await eventually(lambda: clinic.requests[-1][0] == "DELETE")
        assert (clinic.booked, clinic.cancelled) == (["Monday"], [])
        await eventually(lambda: not any("_Link" in repr(task) for task in asyncio.all_tasks()))


async def test_credentials_reach_the_mcp_server_and_nothing_else(caplog, tmp_path):
    caplog.set_level(logging.DEBUG, "antiphon_server")
    async with mcp_server() as clinic, calling(clinic, "--record", str(tmp_path)) as caller:
        tool = clinic.tool(authorization=TOKEN, headers={"X-Api-Key": API_KEY})
        await listing(caller, tool)
        await caller.update(instructions="A later update keeps them.")
        assert (await call(caller, "whoami"))["output"] == "You are Bearer [hidden] with [hidden]."
        body = {"session": {"tools": [tool]}}
        minted = await caller.server.request("POST", "/v1/realtime/client_secrets", json=body)
        clinic.answer = Response(f"Bad token {TOKEN}", 403)
        assert (await call(caller, "whoami"))["error"]["code"] == 403
        settings = caller.server.service.find_session(caller.events[0]["session"]["id"]).settings
    for *_, headers in clinic.requests:
        assert (headers["authorization"], headers["x-api-key"]) == (f"Bearer {TOKEN}", API_KEY)
    assert "HTTP 403" in caplog.text
    seen = f"{caller.events}{caplog.text}{minted.json()}{settings!r}{settings.model_dump_json()}"
    recorded = "".join(path.read_text("latin-1") for path in tmp_path.rglob("*") if path.is_file())
    assert "You are Bearer" in recorded
    assert not any(secret in seen + recorded for secret in (TOKEN, API_KEY))
