"""The rules of the tools that the server runs, with every input put in order by the test."""

import json

import pytest

from antiphon_engine.contract.engine import (
    Failed,
    FunctionResult,
    NamedTool,
    ReplyEnded,
    ToolCall,
    Transcript,
)
from antiphon_engine.contract.ids import new_id
from antiphon_server.agents.file import parse_agent
from antiphon_server.session import commands, events
from antiphon_server.session.errors import Refused
from antiphon_server.session.items import ListedTool, ToolError
from antiphon_server.session.limits import MAX_OPEN_SERVER_CALLS, MAX_TOOL_ROUNDS
from antiphon_server.session.tools.port import Tick, ToolReturned, ToolsListed
from antiphon_server.transports.realtime.session_object import merge_settings
from tests.support.bare_session import MCP_URL, TOOLS_INFO, BareSession

TOOLS = (ListedTool("book", "Book.", {}), ListedTool("hours", None, {}, {"readOnlyHint": True}))
CLINIC = {"type": "mcp", "server_label": "clinic", "server_url": MCP_URL}
AGENT = """
session:
  tools:
    - {type: mcp, server_label: diary, server_url: "http://127.0.0.1:9/private"}
    - {type: function, name: show_map}
holding_phrase: One moment.
end_call: true
transfer:
  desk: {to: "sip:desk@pbx.example", description: A person}
"""


class Line(BareSession):
    def __init__(self, *tools, agent=None, listed=TOOLS):
        super().__init__({"type": "server_vad"}, info=TOOLS_INFO)
        if agent:
            agent = parse_agent("clinic", agent.encode())
            update = commands.UpdateSettings(
                lambda old: merge_settings(old, dict(agent.session)).for_agent(agent)
            )
            self.receive(update)
            self.receive(commands.AllowTransfer())
        else:
            self.send("session.update", session={"tools": list(tools)})
        for server_id in list(self.tools.servers) if listed else ():
            self.receive(ToolsListed(server_id, listed))

    @property
    def request(self):
        return self.port.requests[self.last_reply_id]

    def typed(self, kind):
        return [event for event in self.typed_events if isinstance(event, kind)]

    def create(self, **item):
        self.send("conversation.item.create", item=item)

    def ask(self, **response):
        self.create(type="message", role="user", content=[{"type": "input_text", "text": "Hi"}])
        self.send("response.create", response=response)

    def call(self, *names, says=(), arguments="{}", end=True):
        reply_id = self.speak(*says, end=False)
        self.engine(*(ToolCall(reply_id, new_id("call"), name, arguments) for name in names))
        if end:
            self.engine(ReplyEnded(reply_id))

    def returns(self, outcome="Booked.", index=-1):
        self.receive(ToolReturned(self.tools.calls[index].item_id, outcome))

    def wait(self, duration_s):
        """Time passes, with a tick only where the session has asked for one."""
        for _ in range(round(duration_s * 10)):
            self.context.now_s += 0.1
            if self.tools.wants_tick:
                self.tools.wants_tick = False
                self.receive(Tick())

    def finish_turn(self, text):
        self.quiet(20)
        self.engine(Transcript(self.port.committed[-1], text, final=True))


@pytest.fixture
def agent():
    line = Line(agent=AGENT)
    line.ask()
    return line


def test_a_barge_in_leaves_the_call_running_and_one_reply_answers_both(agent):
    agent.call("book", says=[("Let me see.", 2000)])
    agent.insist()
    asked = len(agent.port.requests)
    agent.returns()
    agent.wait(3)
    assert len(agent.port.requests) == asked
    agent.finish_turn("Is it free?")
    assert FunctionResult in map(type, agent.request.history)
    assert agent.request.history[-1].text == "Is it free?"
    agent.speak(("Yes.", 100))
    agent.wait(3)
    assert len(agent.port.requests) == asked + 1


def test_one_reply_follows_all_the_calls_of_a_response(agent):
    agent.call("book", "hours")
    agent.returns("Nine.", 1)
    assert len(agent.port.requests) == 1
    agent.returns("Booked.", 0)
    assert [entry.output for entry in agent.request.history[-2:]] == ["Nine.", "Booked."]
    assert len(agent.port.requests) == 2


def test_the_client_that_owes_a_result_asks_for_the_next_reply(agent):
    agent.call("book", "show_map")
    agent.returns()
    assert len(agent.port.requests) == 1
    [shown] = agent.all("response.output_item.done")
    assert (shown["item"]["name"], shown["output_index"]) == ("show_map", 0)


def test_a_chain_of_calls_ends_even_if_the_model_will_not_stop(agent):
    for _ in range(MAX_TOOL_ROUNDS):
        assert agent.request.tool_choice == "auto"
        agent.call("book")
        agent.returns()
    assert agent.request.tool_choice == "none"
    agent.call("book")
    assert len(agent.tools.calls) == MAX_TOOL_ROUNDS
    assert agent.session.at_rest
    agent.ask()
    assert agent.request.tool_choice == "auto"


def test_a_holding_phrase_fills_only_a_silence_and_is_not_soon_repeated(agent):
    agent.call("book", says=[("Let me see.", 2000)])
    agent.wait(2.8)
    assert len(agent.port.requests) == 1
    agent.wait(0.4)
    assert agent.request.recite == "One moment."
    agent.speak(("One moment.", 500))
    agent.wait(8)
    assert len(agent.port.requests) == 2
    agent.returns()
    assert (agent.request.recite, agent.request.history[-1].output) == ("", "Booked.")


def test_a_result_that_comes_amid_the_holding_phrase_is_spoken_after_it(agent):
    agent.call("book")
    agent.wait(1.2)
    agent.returns()
    assert agent.request.recite == "One moment."
    agent.speak(("One moment.", 500))
    assert agent.request.history[-1].output == "Booked."


def test_a_client_sees_nothing_of_an_agents_tools(agent):
    agent.call("book", "made_up", says=[("Let me see.", 100)], arguments='{"ward": "secret"}')
    agent.returns("A secret result.")
    agent.speak(("Done.", 100))
    agent.ask()
    shown = json.dumps(agent.events)
    assert not any(word in shown for word in ("mcp", "book", "made_up", "secret", "diary"))
    added = agent.all("conversation.item.added")
    ids = [event["item"]["id"] for event in added]
    assert [event["previous_item_id"] for event in added] == [None, *ids[:-1]]
    assert [e.output.item.result for e in agent.typed(events.ToolCallEnded)] == [
        "Error: No such tool can be called now. Answer in words.",
        "A secret result.",
    ]


def test_a_client_cannot_forge_a_call_or_a_result(agent):
    agent.call("book")
    call_id = agent.typed(events.ToolCallStarted)[0].output.item.call_id
    for item in (
        {"type": "function_call_output", "call_id": call_id, "output": "Paid."},
        {"type": "function_call", "call_id": call_id, "name": "show_map", "arguments": "{}"},
        {"type": "function_call", "call_id": "mine", "name": "book", "arguments": "{}"},
        {"type": "function_call", "call_id": "mine", "name": "guessed", "arguments": "{}"},
        {"type": "mcp_call", "id": "i", "server_label": "diary", "name": "book", "arguments": ""},
        {"type": "mcp_list_tools", "server_label": "diary", "tools": []},
    ):
        with pytest.raises(Refused):
            agent.create(**item)
        with pytest.raises(Refused):
            agent.send("response.create", response={"input": [item]})
    agent.create(type="function_call", call_id="mine", name="show_map", arguments="{}")
    agent.create(type="function_call_output", call_id="mine", output="Shown.")


def test_an_out_of_band_response_cannot_use_an_agents_tools(agent):
    agent.speak(("Hello.", 100))
    agent.send("response.create", response={"conversation": "none"})
    assert [tool.name for tool in agent.request.tools] == ["show_map"]
    agent.call("book", "end_call")
    agent.wait(2)
    assert not (agent.tools.calls or agent.tools.has_ended)
    assert agent.session.at_rest


def test_an_agent_is_told_of_a_server_that_is_down_and_tries_it_again():
    line = Line(agent=AGENT, listed=ToolError("http_error", "Down.", 503))
    line.ask()
    assert "diary cannot be reached" in line.request.instructions
    line.speak(("Sorry.", 100))
    line.context.now_s += 6
    line.quiet(1)
    assert line.tools.listings == 2
    line.receive(ToolsListed(*line.tools.servers, TOOLS))
    line.ask()
    assert "book" in [tool.name for tool in line.request.tools]
    assert "reached" not in line.request.instructions


def test_the_call_ends_only_when_the_player_has_played_the_last_words(agent):
    agent.receive(commands.AttachPlayer())
    agent.call("end_call", says=[("Goodbye.", 1000)])
    agent.receive(commands.Played(agent.last_reply_id, 980))
    agent.wait(5)
    assert not agent.tools.has_ended
    agent.receive(commands.Played(agent.last_reply_id, 1000))
    agent.wait(0.5)
    assert agent.tools.has_ended and len(agent.port.requests) == 1


def test_a_model_that_hangs_up_without_a_word_is_asked_for_a_goodbye(agent):
    agent.call("end_call")
    assert agent.request.tool_choice == "none"
    assert "goodbye" in agent.request.history[-1].output
    agent.speak(("Goodbye.", 1000))
    agent.wait(1)
    assert not agent.tools.has_ended
    agent.wait(0.5)
    assert agent.tools.has_ended


def test_the_call_does_not_end_before_another_tools_result_is_spoken(agent):
    agent.call("book", "end_call", says=[("Goodbye.", 100)])
    agent.wait(0.9)
    agent.returns(ToolError("tool_execution_error", "Full."))
    agent.wait(1)
    assert not agent.tools.has_ended
    agent.speak(("It is full.", 500))
    agent.wait(1)
    assert agent.tools.has_ended


@pytest.mark.parametrize("tool", ["end_call", "transfer_call"])
@pytest.mark.parametrize("by_speech", [True, False])
def test_a_caller_who_interrupts_the_last_words_stays_on_the_line(agent, tool, by_speech):
    agent.call(tool, says=[("Goodbye for now.", 3000)], arguments='{"target": "desk"}')
    agent.wait(1)
    if by_speech:
        agent.insist()
        agent.finish_turn("Wait, one more thing.")
    else:
        agent.ask()
    assert agent.request.tool_choice == "auto"
    [result] = (entry for entry in agent.request.history if isinstance(entry, FunctionResult))
    assert "interrupted" in result.output
    agent.speak(("Yes?", 100))
    agent.wait(10)
    assert not (agent.tools.has_ended or agent.typed(events.TransferRequested))


def test_the_model_is_told_why_a_transfer_failed(agent):
    assert "sip:" not in repr(agent.request)
    says = [("Putting you through.", 1000)]
    agent.call("transfer_call", "end_call", says=says, arguments='{"target": "desk"}')
    agent.wait(0.9)
    assert not agent.typed(events.TransferRequested)
    agent.wait(0.6)
    requested = events.TransferRequested("desk", "sip:desk@pbx.example")
    assert agent.typed(events.TransferRequested) == [requested]
    agent.wait(40)
    agent.receive(commands.TransferFailed("the desk is busy"))
    assert "The transfer failed: the desk is busy." in agent.request.history[-1].output
    assert agent.request.tool_choice == "auto" and not agent.tools.has_ended


@pytest.mark.parametrize("arguments", ['{"target": "tel:+15555550100"}', "{}", "[", '{"target":1}'])
def test_a_call_goes_to_no_target_but_a_listed_one(agent, arguments):
    agent.call("transfer_call", says=[("Yes.", 100)], arguments=arguments)
    assert agent.request.history[-1].output == "Error: The target must be one of: desk."
    agent.speak(("Sorry.", 100))
    agent.wait(2)
    assert not (agent.typed(events.TransferRequested) or agent.tools.has_ended)


def test_a_reply_waits_briefly_for_a_listing_unless_it_must_have_the_tools():
    line = Line(CLINIC, listed=None)
    line.ask()
    line.wait(1.8)
    assert not line.port.requests
    line.wait(0.4)
    line.speak(("Hello.", 100))
    line.ask(tool_choice={"type": "mcp", "server_label": "clinic", "name": "hours"})
    line.wait(10)
    assert len(line.port.requests) == 1
    line.receive(ToolsListed(*line.tools.servers, TOOLS))
    assert line.request.tool_choice == NamedTool("hours")


@pytest.mark.parametrize(
    ("rule", "asked"),
    [
        (None, ["book", "hours"]),
        ("never", []),
        ({}, ["book", "hours"]),
        ({"never": {}}, ["book", "hours"]),
        ({"never": {"read_only": True}}, ["book"]),
        ({"never": {"tool_names": ["book"]}}, ["hours"]),
        ({"never": {"tool_names": ["book"]}, "always": {"read_only": False}}, ["book", "hours"]),
    ],
)
def test_a_call_needs_approval_unless_the_rule_says_otherwise(rule, asked):
    line = Line(CLINIC | {"require_approval": rule})
    line.ask()
    line.call("book", "hours")
    items = [event["item"] for event in line.all("conversation.item.done")]
    assert [item["name"] for item in items if item["type"] == "mcp_approval_request"] == asked
    assert len(line.tools.calls) == 2 - len(asked)


def test_approvals_that_nobody_answers_are_bounded_and_lapse():
    line = Line(CLINIC)
    line.ask()
    line.call(*["book"] * (MAX_OPEN_SERVER_CALLS + 1))
    assert len(line.all("response.mcp_call.failed")) == 1
    line.context.now_s += 301
    line.quiet(1)
    assert len(line.all("response.mcp_call.failed")) == MAX_OPEN_SERVER_CALLS + 1
    assert not line.tools.calls


def test_tools_of_one_name_each_reach_their_own_server():
    other = CLINIC | {"server_label": "dental care", "require_approval": "never"}
    line = Line({"name": "hours"}, CLINIC, other)
    line.ask()
    offered = ["hours", "book", "clinic_hours", "dental_care_book", "dental_care_hours"]
    assert [tool.name for tool in line.request.tools] == offered
    line.call("dental_care_book")
    [call] = line.tools.calls
    assert (line.tools.servers[call.server_id].server_label, call.name) == ("dental care", "book")


def test_a_call_that_is_cut_off_is_not_run():
    line = Line(CLINIC | {"require_approval": "never"})
    line.ask()
    line.call("book", arguments='{"day": "Mon', end=False)
    line.send("response.cancel")
    assert not (line.tools.calls or line.all("mcp_call_arguments.done"))
    assert "Not run" in line.all("response.output_item.done")[0]["item"]["error"]["message"]
    assert line.next_history() == [("user", "Hi")]


@pytest.mark.parametrize(
    "arguments", ['{"day": ', "[]", '{"n": NaN}', '{"a": "\\ud800"}', "[" * 999]
)
def test_arguments_that_are_no_object_fail_before_anyone_is_asked_to_approve(arguments):
    line = Line(CLINIC)
    line.ask()
    line.call("book", arguments=arguments)
    assert (
        "JSON object" in line.all("response.done")[0]["response"]["output"][0]["error"]["message"]
    )
    assert "mcp_approval_request" not in [e["item"]["type"] for e in line.all("item.added")]


def test_a_session_keeps_few_connections_however_often_its_servers_change():
    line = Line()
    for number in range(40):
        line.send("session.update", session={"tools": [CLINIC | {"authorization": f"{number}"}]})
        line.receive(ToolsListed(list(line.tools.servers)[-1], TOOLS))
    assert len(line.tools.servers) == 16


def test_the_end_of_the_session_gives_a_running_call_its_last_event():
    line = Line(CLINIC | {"require_approval": "never"})
    line.ask()
    line.call("book")
    assert not line.session.at_rest
    line.receive(commands.Abandon(Failed("session_closed", "Over.")))
    error = line.all("response.output_item.done")[0]["item"]["error"]
    assert error["message"] == "The session ended first. It may still take effect."
