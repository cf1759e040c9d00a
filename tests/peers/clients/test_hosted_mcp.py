"""The JavaScript Agents SDK's hosted MCP tool. Python's realtime agents take only functions."""

from tests.peers.clients.rig import KEY, calling
from tests.support.mcp_server import mcp_server
from tests.support.server import INSTANT, serving

PROGRAM = "../tests/peers/clients/hosted_mcp.mjs"


async def test_the_agents_sdk_lists_calls_rejects_and_approves(tmp_path):
    async with mcp_server() as clinic:
        async with serving(*INSTANT, "--api-key", KEY, "--mcp-servers", clinic.url) as server:
            async with calling(PROGRAM, server, tmp_path, MCP_URL=clinic.url) as call:
                await call.until(lambda: len(call.logged("agent")) == 3)
    assert call.logged("tools")[-1] == "hours,book"
    assert call.logged("agent") == [
        "The tool said: Open from nine on Monday.",
        "The tool said: Error: Not run: the user did not approve it. The user's reason: Closed.",
        "The tool said: Booked for Friday.",
    ]
    assert clinic.booked == ["Friday"]
    assert len(call.events("mcp_list_tools.completed")) == 1
