"""Reads a scenario file. Users keep these, so whatever version 1 accepts it accepts for ever."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Literal, Self, cast

from pydantic import AfterValidator, BeforeValidator, Field

from antiphon_engine.audio.files import AudioFileError, read_audio
from antiphon_server.client import Event
from antiphon_server.session.limits import MAX_TEXT_CHARS
from antiphon_server.session.settings import SessionSettings
from antiphon_server.setup.yaml_file import (
    Count,
    Fields,
    Items,
    Mistake,
    Pairs,
    Scalar,
    Seconds,
    Value,
    fields_of,
    is_null,
    json_object,
    read_yaml,
    require_known,
    require_version,
    validated,
)
from antiphon_server.tools.replay.player import (
    RATE_HZ,
    Action,
    Scenario,
    ScenarioPlayer,
    ScenarioStep,
)
from antiphon_server.tools.replay.wording import Wording, words_of
from antiphon_server.transports.realtime.client_events import ResponseFields

VERSION = 1
DEFAULT_TIMEOUT_S = 60.0
# The server ignores fields that it does not know, so it would not report a misspelt one.
_SESSION_FIELDS = tuple(SessionSettings.model_fields)
_RESPONSE_FIELDS = (*_SESSION_FIELDS, *ResponseFields.model_fields)


def _with_words(phrase: str) -> str:
    if not words_of(phrase):
        raise ValueError("This holds no words, and only words are compared.")
    return phrase


_Phrases = Annotated[
    tuple[Annotated[str, AfterValidator(_with_words)], ...],
    BeforeValidator(lambda value: value if isinstance(value, Items) else [value]),
]


class _File(Fields, frozen=True):
    version: str
    description: object = None
    session: object = None
    timeout: Annotated[Seconds, Field(gt=0)] = DEFAULT_TIMEOUT_S
    other_replies: Literal["counted", "ignored"] = "counted"
    steps: list[object] = Field(min_length=1)


class _Say(Fields, frozen=True):
    file: str = ""
    start_s: Seconds = Field(default=0, alias="from")
    end_s: Seconds | None = Field(default=None, alias="to")

    @classmethod
    def from_text(cls, text: Scalar) -> Value:
        return Pairs({Scalar("file"): text})


class _Words(Fields, frozen=True):
    """What a transcript, or the heard part of a reply, is expected to say."""

    text: str | None = None
    contains: _Phrases = ()
    lacks: _Phrases = ()
    min_words: Count | None = None
    max_words: Count | None = None
    on_simulator: Self | None = None

    @classmethod
    def from_text(cls, text: Scalar) -> Value:
        return Pairs({Scalar("text"): text}) if text or text.is_quoted else text

    @property
    def wording(self) -> Wording:
        return Wording(self.text, self.contains, self.lacks, self.min_words, self.max_words)


class _Reply(_Words, frozen=True):
    status: Literal["completed", "incomplete", "cancelled", "failed"] | None = None
    output_tokens: Count | None = None


class _ToolCall(Fields, frozen=True):
    name: str = Field(min_length=1)
    arguments: object = None

    @classmethod
    def from_text(cls, text: Scalar) -> Value:
        return Pairs({Scalar("name"): text})


class _ToolAnswer(Fields, frozen=True):
    name: str | None = None
    output: str | None = None
    file: str | None = None

    @classmethod
    def from_text(cls, text: Scalar) -> Value:
        return Pairs({Scalar("output"): text}) if text or text.is_quoted else text


def load_scenario(path: Path) -> Scenario:
    """Raises `Mistake`."""
    root = read_yaml(path)
    if not (isinstance(root, Pairs) and Scalar("version") in root):
        raise Mistake(root.line, f"A scenario begins with `version: {VERSION}`.")
    require_version(root, VERSION, "scenarios")
    file = validated(_File, root)
    script = [_step(value, path.parent) for value in cast(list[Value], file.steps)]
    _check_order(script)
    session = fields_of(root).get(Scalar("session"))
    settings = {} if session is None else json_object(session, _SESSION_FIELDS)
    line = 0 if session is None else session.line
    return Scenario(path, script, file.timeout, settings, line, file.other_replies == "ignored")


def _check_order(script: list[ScenarioStep]) -> None:
    has_reply, open_calls = False, 0
    for step in script:
        has_reply |= step.name in ("expect_speaking", "expect_reply", "expect_tool_call")
        open_calls += (step.name == "expect_tool_call") - (step.name == "answer_tool_call")
        if step.name in ("play", "listen", "expect_heard") and not has_reply:
            message = f"{step.name} needs a reply. Put expect_speaking or expect_reply before it."
            raise Mistake(step.line, message)
        if step.name == "expect_end" and step is not script[-1]:
            raise Mistake(step.line, "expect_end must be the last step.")
        if open_calls < 0:
            raise Mistake(step.line, "There is no call to answer. Put expect_tool_call before it.")


def _step(step: Value, folder: Path) -> ScenarioStep:
    if isinstance(step, Pairs) and len(step) == 1:
        [(name, value)] = step.items()
    elif isinstance(step, Scalar):
        name, value = step, Scalar()
        value.line = step.line
    else:
        message = "Each step has its own dash, and its fields are indented under it."
        raise Mistake(step.line, message)
    require_known(name, (*_WITH_FILES, *_SIMPLE, *_WORDED), "step")
    if name in _WORDED:
        on_model, on_simulator = _WORDED[name](value)
    elif name in _WITH_FILES:
        on_model = on_simulator = _WITH_FILES[name](value, folder)
    else:
        on_model = on_simulator = _SIMPLE[name](value)
    return ScenarioStep(name.line, str(name), on_model, on_simulator)


def _say(value: Value, folder: Path) -> Action:
    say = validated(_Say, value)
    if not say.file or "\0" in say.file:
        raise Mistake(value.line, "Name the audio file to say, as in `say: hello.wav`.")
    try:
        whole = read_audio(folder / say.file.replace("\\", "/"), rate_hz=RATE_HZ)
    except AudioFileError as error:
        raise Mistake(value.line, f"{folder / say.file}: {error}") from None
    end = None if say.end_s is None else round(say.end_s * RATE_HZ)
    samples = whole[round(say.start_s * RATE_HZ) : end]
    if not len(samples):
        message = f"There is no audio in that span. {say.file} lasts {len(whole) / RATE_HZ:.2f}s."
        raise Mistake(value.line, message)
    return partial(ScenarioPlayer.say, samples=samples)


def _expect_tool_call(value: Value) -> Action:
    call = validated(_ToolCall, value)
    # A tool's `name` or `text` is not an event's, and may well be a number.
    arguments = json_object(
        cast(Value, Pairs() if call.arguments is None else call.arguments), text_fields=()
    )
    return partial(ScenarioPlayer.expect_tool_call, name=call.name, arguments=arguments)


def _answer_tool_call(value: Value, folder: Path) -> Action:
    answer = validated(_ToolAnswer, value)
    if (answer.output is None) == (answer.file is None):
        raise Mistake(value.line, "Give either the tool's `output` or the `file` that holds it.")
    output = answer.output or ""
    if answer.file is not None:
        path = folder / answer.file.replace("\\", "/")
        try:
            with path.open(encoding="utf-8-sig", newline="") as file:
                output = file.read(MAX_TEXT_CHARS + 1)
        except (OSError, ValueError) as error:
            raise Mistake(value.line, f"{path} cannot be read as UTF-8 text: {error}") from None
    if len(output) > MAX_TEXT_CHARS:
        raise Mistake(value.line, f"A tool's output holds at most {MAX_TEXT_CHARS} characters.")
    return partial(ScenarioPlayer.answer_tool_call, name=answer.name, output=output)


def _seconds(value: Value) -> float:
    return validated(Seconds, value)


def _send(event: Event) -> Action:
    return partial(ScenarioPlayer.send, event=event)


def _bare(action: Action) -> Callable[[Value], Action]:
    def parse(value: Value) -> Action:
        if not is_null(value):
            raise Mistake(value.line, "This step takes no value.")
        return action

    return parse


def _type(value: Value) -> Action:
    if not (text := validated(str, value)):
        raise Mistake(value.line, "Give the text to type, as in `type: Hello`.")
    item = {"type": "message", "role": "user", "content": [{"type": "input_text", "text": text}]}
    return _send({"type": "conversation.item.create", "item": item})


def _play(value: Value) -> Action:
    whole = is_null(value) or value == "all"
    return partial(ScenarioPlayer.play, until_ms=None if whole else round(_seconds(value) * 1000))


def _event(value: Value) -> Event:
    event = {"type": str(value)} if isinstance(value, Scalar) else json_object(value)
    if not event.get("type") or not isinstance(event["type"], str):
        raise Mistake(value.line, "An event needs its `type`.")
    return event


def _expect_words(expect: Action, value: Value) -> tuple[Action, Action]:
    words = validated(_Words, value)
    on_model = partial(expect, wording=words.wording)
    simulated = words.on_simulator
    return on_model, partial(expect, wording=simulated.wording) if simulated else on_model


def _expect_reply(value: Value) -> tuple[Action, Action]:
    reply = validated(_Reply, value)
    on_model = partial(
        ScenarioPlayer.expect_reply,
        wording=reply.wording,
        status=reply.status or "completed",
        output_tokens=reply.output_tokens,
    )
    if not (simulated := reply.on_simulator):
        return on_model, on_model
    ending = simulated.model_dump(include={"status", "output_tokens"}, exclude_none=True)
    return on_model, partial(on_model, wording=simulated.wording, **ending)


_WITH_FILES = {"say": _say, "answer_tool_call": _answer_tool_call}
_SIMPLE: dict[str, Callable[[Value], Action]] = {
    "pause": lambda value: partial(ScenarioPlayer.pause, duration_s=_seconds(value)),
    "wait": lambda value: partial(ScenarioPlayer.wait, duration_s=_seconds(value)),
    "commit": _bare(_send({"type": "input_audio_buffer.commit"})),
    "type": _type,
    "respond": lambda value: _send(
        {"type": "response.create", "response": json_object(value, _RESPONSE_FIELDS)}
    ),
    "play": _play,
    "listen": lambda value: partial(_play(value), sends_silence=True),
    "disconnect": lambda value: partial(
        ScenarioPlayer.disconnect, duration_s=0 if is_null(value) else _seconds(value)
    ),
    "send": lambda value: _send(_event(value)),
    "expect_speaking": _bare(partial(ScenarioPlayer.expect_speaking)),
    "expect_listening": _bare(partial(ScenarioPlayer.expect_listening)),
    "expect_end": _bare(partial(ScenarioPlayer.expect_end)),
    "expect_tool_call": _expect_tool_call,
    "expect_event": lambda value: partial(ScenarioPlayer.expect_event, pattern=_event(value)),
}
# Each gives the step's action on a model, and on the simulator.
_WORDED: dict[str, Callable[[Value], tuple[Action, Action]]] = {
    "expect_transcript": partial(_expect_words, partial(ScenarioPlayer.expect_transcript)),
    "expect_reply": _expect_reply,
    "expect_heard": partial(_expect_words, partial(ScenarioPlayer.expect_heard)),
}
