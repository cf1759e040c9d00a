import asyncio
import itertools
import socket
from contextlib import aclosing

import pytest

from antiphon_engine.contract.engine import (
    FunctionCall,
    FunctionResult,
    Message,
    NamedTool,
    ReplyRequest,
    Tool,
    Usage,
)
from antiphon_engine.contract.errors import BackendError, ContextLengthExceeded, StartupError
from antiphon_engine.contract.parts import Finished, Generated, GeneratedCall
from antiphon_engine.remote.chat import RemoteChat
from antiphon_engine.remote.http import Api
from tests.support.backends import MODEL, Backend, Call, Reply
from tests.support.engine_caller import question, started

WEATHER = Tool("weather", "Look at the sky", {"type": "object", "properties": {}})
CLOCK = Tool("clock", "Tell the time", {})


@pytest.fixture
def backend():
    with Backend() as backend:
        yield backend
        backend.wait_until(lambda: backend.open_connections == 0)


def chat_at(backend, limit=None, key=None, **options):
    return started(RemoteChat(backend.url, None, limit, key, **options))


async def collect(outputs):
    return [output async for output in outputs]


def text_of(outputs):
    return "".join(output.text for output in outputs if isinstance(output, Generated))


def calls_of(outputs):
    calls = []
    for piece in (output for output in outputs if isinstance(output, GeneratedCall)):
        if not calls or calls[-1][0] != piece.call_id:
            calls.append([piece.call_id, piece.name, ""])
        calls[-1][2] += piece.arguments
    return calls


def delta(**fields):
    return {"choices": [{"delta": fields}]}


def call_piece(index, arguments, name=None, call_id=None):
    function = {"name": name, "arguments": arguments}
    return delta(tool_calls=[{"index": index, "id": call_id, "function": function}])


async def test_a_reply_streams_from_the_discovered_model(backend):
    backend.replies.append(Reply("It is Paris."))
    async with chat_at(backend) as chat:
        outputs = await collect(chat.generate(question("Capital of France?")))
    assert [output.text for output in outputs[:-1]] == ["It", " is", " Paris."]
    assert outputs[-1] == Finished(Usage(3, 3), hit_limit=False)
    assert (chat.info.name, chat.info.max_model_len) == (MODEL, None)
    assert not {"tools", "tool_choice", "max_tokens"} & backend.chat_requests[0].keys()


@pytest.mark.parametrize("suffix", ["", "/", "/v1/"])
async def test_the_url_may_be_written_in_any_usual_way(backend, suffix):
    async with started(RemoteChat(backend.url[:-3] + suffix, None, None, None)) as chat:
        assert chat.info.name == MODEL


async def test_tool_calls_stream_and_their_results_go_back(backend):
    calls = [Call("weather", '{"city": "Paris"}', "a"), Call("weather", "", "b")]
    backend.replies.append(Reply("Let me see.", calls))
    history = Message("user", "Hi"), FunctionCall("a", "weather", "{}"), FunctionResult("a", "sun")
    async with chat_at(backend) as chat:
        asked = question("Hi", tools=(CLOCK, WEATHER), tool_choice=NamedTool("weather"))
        outputs = await collect(chat.generate(asked))
        await collect(chat.generate(ReplyRequest(history=history)))
    assert calls_of(outputs) == [["a", "weather", '{"city": "Paris"}'], ["b", "weather", "{}"]]
    assert sum(isinstance(output, GeneratedCall) for output in outputs) > 2
    first, second = backend.chat_requests
    assert first["tool_choice"] == {"type": "function", "function": {"name": "weather"}}
    [offered] = first["tools"]
    assert offered["function"]["parameters"] == WEATHER.parameters
    assert second["messages"][-1] == {"role": "tool", "tool_call_id": "a", "content": "sun"}


@pytest.mark.parametrize(
    "pieces",
    [
        [(0, "{", "f", "a"), (1, "{", "g", "b"), (0, "}"), (1, "}")],
        [(0, "{}", "f", "a"), (0, "{}", "g", "b")],
        [(0, "{}", "f", "a"), (1, "{}", "g", "a")],
        [(0, {}, "f"), (1, {}, "g")],
    ],
    ids=["interleaved", "one index", "one id", "no ids and parsed arguments"],
)
async def test_calls_come_out_whole_however_the_server_sends_them(backend, pieces):
    backend.replies.append(Reply(events=[*(call_piece(*piece) for piece in pieces), "[DONE]"]))
    async with chat_at(backend) as chat:
        calls = calls_of(await collect(chat.generate(question("Hi"))))
    assert [call[1:] for call in calls] == [["f", "{}"], ["g", "{}"]]


async def test_llama_cpp_is_made_to_call_the_only_tool_that_it_is_offered(backend):
    backend.owned_by = "llamacpp"
    async with chat_at(backend) as chat:
        asked = question("Hi", tools=(WEATHER, CLOCK), tool_choice=NamedTool("clock"))
        await collect(chat.generate(asked))
    [body] = backend.chat_requests
    assert [tool["function"]["name"] for tool in body["tools"]] == ["clock"]
    assert body["tool_choice"] == "required"


async def test_a_named_tool_that_is_not_offered_is_refused(backend):
    async with chat_at(backend) as chat:
        with pytest.raises(BackendError, match="'weather', which is not one of the tools"):
            await anext(
                chat.generate(question("Hi", tools=(CLOCK,), tool_choice=NamedTool("weather")))
            )


@pytest.mark.parametrize("field", ["reasoning_content", "reasoning"])
async def test_reasoning_is_not_spoken_and_the_log_has_the_remedy_once(backend, caplog, field):
    backend.default_reply = Reply(events=[delta(**{field: "Hmm"}), delta(content="Yes"), "[DONE]"])
    async with chat_at(backend) as chat:
        for _ in range(2):
            assert text_of(await collect(chat.generate(question("Hi")))) == "Yes"
    assert caplog.text.count("--llm-extra-body") == 1


@pytest.mark.parametrize("thought", [delta(reasoning="Hmm"), delta(content="<think>Hmm")])
async def test_a_model_that_only_thinks_fails_with_that_cause(backend, monkeypatch, thought):
    backend.replies.append(Reply(events=[thought, thought, "[DONE]"]))
    backend.replies.append(Reply(events=itertools.repeat(thought)))
    for thinking_s, cause in ((55, "reasoning and no answer"), (0, "think for 0 s")):
        monkeypatch.setattr("antiphon_engine.remote.chat.THINKING_TIMEOUT_S", thinking_s)
        async with chat_at(backend) as chat:
            with pytest.raises(BackendError, match=cause):
                await collect(chat.generate(question("Hi")))


async def test_a_trial_request_finds_each_effort_at_which_the_template_opens_the_reasoning(backend):
    def reply(body):
        return Reply("Hmm.</think> Yes" if body.get("reasoning_effort") == "high" else "Yes")

    backend.trial_reply = backend.default_reply = reply
    async with chat_at(backend) as chat:
        assert len(backend.trial_requests) == 1
        for effort, text in 2 * [(None, "Yes"), ("high", "<think>Hmm.</think> Yes")]:
            outputs = await collect(chat.generate(question("Hi", reasoning_effort=effort)))
            assert text_of(outputs) == text
    assert len(backend.trial_requests) == 2


async def test_a_trial_that_fails_at_the_start_is_made_again_before_the_first_reply(backend):
    backend.trial_reply = Reply(status=507)
    async with chat_at(backend) as chat:
        backend.trial_reply = backend.default_reply = Reply("Hmm.[/THINK]Yes")
        assert text_of(await collect(chat.generate(question("Hi")))) == "[think]Hmm.[/THINK]Yes"


@pytest.mark.parametrize(
    ("trial", "warning"),
    [(Reply("On and", endless=True), "did not finish"), (Reply("No", status=400), "refused a")],
)
async def test_a_trial_that_shows_nothing_is_reported_and_replies_go_on(
    backend, caplog, trial, warning
):
    backend.trial_reply = trial
    async with chat_at(backend) as chat:
        assert text_of(await collect(chat.generate(question("Hi")))).startswith("Hello")
    assert warning in caplog.text and len(backend.trial_requests) == 1


async def test_an_effort_that_the_server_refuses_is_left_out_from_then_on(backend):
    backend.replies.append(Reply("Unrecognized argument: reasoning_effort", status=400))
    async with chat_at(backend) as chat:
        for _ in range(2):
            assert text_of(await collect(chat.generate(question("Hi", reasoning_effort="low"))))
    assert [body.get("reasoning_effort") for body in backend.chat_requests] == ["low", None, None]


async def test_the_extra_body_gives_defaults_and_a_ceiling_and_takes_fields_out(backend):
    extra = {"top_k": 1, "reasoning_effort": "none", "max_tokens": 4, "stream_options": None}
    async with chat_at(backend, extra_body=extra) as chat:
        await collect(chat.generate(question("Hi", max_output_tokens=9)))
        await collect(chat.generate(question("Hi", max_output_tokens=2, reasoning_effort="high")))
    sent = [[body.get(key, "absent") for key in extra] for body in backend.chat_requests]
    assert sent == [[1, "none", 4, "absent"], [1, "high", 2, "absent"]]


@pytest.mark.parametrize("extra", [{"stream": False}, {"max_tokens": "many"}])
async def test_an_extra_body_that_cannot_work_stops_the_start(backend, extra):
    with pytest.raises(StartupError, match="--llm-extra-body"):
        async with chat_at(backend, extra_body=extra):
            pass


@pytest.mark.parametrize(
    "fault",
    [
        Reply(status=429, headers={"retry-after-ms": "20", "retry-after": "60"}),
        Reply(status=503),
        Reply("a", drop_after=0),
        Reply(events=[delta(role="assistant"), {"error": {"message": "Overloaded"}}]),
        Reply(finish_reason="abort"),
    ],
)
async def test_a_passing_fault_gets_one_more_try(backend, fault):
    backend.replies += [fault, Reply("Fine"), fault, fault]
    async with chat_at(backend) as chat:
        assert text_of(await collect(chat.generate(question("Hi")))) == "Fine"
        with pytest.raises(BackendError):
            await collect(chat.generate(question("Hi")))
    assert len(backend.chat_requests) == 4


@pytest.mark.parametrize(
    "fault",
    [
        Reply(status=400),
        Reply(status=429, headers={"retry-after": "3"}),
        Reply(status=429, headers={"retry-after": "1.9"}),
        Reply(events=[delta(content="Said"), {"error": {"message": "Busy", "code": 429}}]),
    ],
    ids=["lasting", "a long wait", "past the deadline", "after output"],
)
async def test_no_other_fault_is_tried_again(backend, monkeypatch, fault):
    backend.replies.append(fault)
    monkeypatch.setattr("antiphon_engine.remote.http.FIRST_OUTPUT_TIMEOUT_S", 1.8)
    async with chat_at(backend) as chat:
        with pytest.raises(BackendError, match="answered"):
            await collect(chat.generate(question("Hi")))
    assert len(backend.chat_requests) == 1


@pytest.mark.parametrize(("served", "asked"), [(10, None), (10, 99), (99, 10), (None, 10)], ids=str)
async def test_the_lower_limit_is_published_and_enforced(backend, served, asked):
    backend.max_model_len = served
    backend.default_reply = Reply("word", endless=True)
    async with chat_at(backend, asked) as chat:
        assert chat.info.max_model_len == 10
        for words in (8, 9):
            outputs = await collect(chat.generate(question("a " * words, max_output_tokens=50)))
            assert outputs[-1] == Finished(Usage(words, 10 - words), hit_limit=True)
        for words in (10, 11):
            with pytest.raises(ContextLengthExceeded):
                await anext(chat.generate(question("a " * words)))
        outputs = await collect(chat.generate(question("a", max_output_tokens=3)))
        assert outputs[-1] == Finished(Usage(1, 3), hit_limit=True)


@pytest.mark.parametrize(
    ("refusal", "caps_then"),
    [
        ("This model's maximum context length is 9 tokens.", {}),
        ("Use 'max_completion_tokens' instead.", {"max_completion_tokens": 50}),
    ],
)
async def test_a_refusal_of_the_cap_alone_does_not_fail_the_reply(backend, refusal, caps_then):
    backend.replies += [Reply(refusal, status=400), Reply("Fine")]
    async with chat_at(backend) as chat:
        assert text_of(await collect(chat.generate(question("Hi", max_output_tokens=50)))) == "Fine"
    assert {k: v for k, v in backend.chat_requests[1].items() if "tokens" in k} == caps_then


@pytest.mark.parametrize(
    ("reply", "code", "cause"),
    [
        (Reply("Out of memory", status=507), "llm_error", "507. The log has its reason at"),
        (Reply("a b c", drop_after=1), "llm_error", "broke off"),
        (Reply("a b c", stall_after=1), "llm_timeout", "deadline"),
        (Reply(events=[delta(content="a")]), "llm_error", "before the reply was finished"),
        (Reply(events=["<html>"]), "llm_error", "not a chat completion"),
        (Reply(events=[delta(content=7)]), "llm_error", "not a chat completion"),
        (
            Reply(events=[delta(content="a"), {"error": {"message": "It died"}}]),
            "llm_error",
            "answered 500",
        ),
        (Reply(events=[delta(content="a"), *[delta()] * 999], delay_s=0.02), "llm_timeout", ""),
    ],
)
async def test_a_fault_is_named_and_the_next_reply_works(backend, monkeypatch, reply, code, cause):
    backend.replies += [reply, Reply("Fine", events=[delta(content="Fine"), "[DONE]"])]
    if code == "llm_timeout":
        monkeypatch.setattr("antiphon_engine.remote.http.NEXT_OUTPUT_TIMEOUT_S", 0.2)
    async with chat_at(backend) as chat:
        with pytest.raises(BackendError) as failure:
            await collect(chat.generate(question("Hi")))
        async with aclosing(chat.generate(question("Hi"))) as outputs:
            assert (await anext(outputs)).text == "Fine"
    assert failure.value.code == code
    assert cause in f"{failure.value.message} {failure.value.detail}"


async def test_the_first_token_has_a_deadline(backend, monkeypatch):
    backend.replies.append(Reply("a", stall_after=0))
    monkeypatch.setattr("antiphon_engine.remote.http.FIRST_OUTPUT_TIMEOUT_S", 1.5)
    async with chat_at(backend) as chat:
        with pytest.raises(BackendError, match="deadline"):
            await anext(chat.generate(question("Hi")))


async def test_cancelled_replies_leave_no_connection(backend):
    backend.default_reply = Reply("word", endless=True, stall_after=1)
    async with chat_at(backend) as chat:
        for turns_of_the_loop in range(120):
            reading = asyncio.create_task(collect(chat.generate(question("Hi"))))
            for _ in range(turns_of_the_loop):
                await asyncio.sleep(0)
            reading.cancel()
            await asyncio.wait([reading])
        async with aclosing(chat.generate(question("Hi"))) as outputs:
            await anext(outputs)
            assert backend.open_requests
        await backend.until(lambda: backend.open_connections == 0)


async def test_replies_share_a_connection(backend, monkeypatch):
    monkeypatch.setattr("antiphon_engine.remote.http._END_OF_BODY_S", 30)
    async with chat_at(backend) as chat:
        for _ in range(3):
            async with aclosing(chat.generate(question("Hi"))) as outputs:
                while not isinstance(await anext(outputs), Finished):
                    pass
    assert backend.accepted_connections == 1


async def test_a_kept_connection_that_the_server_closed_is_no_fault(backend, caplog):
    backend.replies += [Reply(hangs_up=True), Reply("Fine")]
    async with chat_at(backend) as chat:
        assert text_of(await collect(chat.generate(question("Hi")))) == "Fine"
    assert not caplog.text


async def test_the_key_is_sent_and_a_wrong_one_is_named(backend):
    backend.api_key = "right"
    async with chat_at(backend, key="right\n") as chat:
        assert text_of(await collect(chat.generate(question("Hi"))))
    with pytest.raises(StartupError, match="--llm-api-key"):
        async with chat_at(backend, key="wrong"):
            pass


async def test_a_bad_address_stops_the_start_without_showing_its_secret():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}/v1"
        for url, cause in ((f"http://me:secret@{address}", "reached"), (address, "not an HTTP")):
            with pytest.raises(StartupError, match=cause) as failure:
                async with started(RemoteChat(url, None, None, None)):
                    pass
            assert "secret" not in str(failure.value)


async def test_a_loopback_server_is_reached_without_the_proxy(backend, monkeypatch):
    with Backend() as proxy:
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.setenv("no_proxy", "")
        async with chat_at(backend) as chat:
            await collect(chat.generate(question("Hello?")))
        assert backend.chat_requests and not proxy.chat_requests


async def test_another_host_is_reached_through_the_proxy(backend, monkeypatch):
    monkeypatch.setenv("http_proxy", backend.url.removesuffix("/v1"))
    monkeypatch.setenv("no_proxy", "")
    async with started(RemoteChat("http://chat.invalid/v1", MODEL, None, None)):
        assert backend.accepted_connections == 1


async def test_an_unusable_proxy_stops_the_start_with_the_remedy(monkeypatch):
    monkeypatch.setenv("all_proxy", "gopher://127.0.0.1")
    monkeypatch.setenv("no_proxy", "")
    with pytest.raises(StartupError, match="ALL_PROXY"):
        await Api("llm", "http://chat.invalid", None).open()
