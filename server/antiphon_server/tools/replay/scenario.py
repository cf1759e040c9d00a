"""Reads a scenario file. Users keep these, so whatever version 1 accepts it accepts for ever."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from yaml import MappingNode, Node, ScalarNode, SequenceNode

from antiphon_engine.audio.files import AudioFileError, read_audio
from antiphon_server.client import Event
from antiphon_server.session.settings import SessionSettings
from antiphon_server.tools.replay import nodes
from antiphon_server.tools.replay.nodes import Mistake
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
_TOP_FIELDS = ("version", "description", "session", "timeout", "steps")
_WORDING_FIELDS = ("text", "contains", "lacks", "min_words", "max_words")
_REPLY_FIELDS = (*_WORDING_FIELDS, "status", "output_tokens")
_STATUSES = ("completed", "incomplete", "cancelled", "failed")
# The server ignores fields that it does not know, so it would not report a misspelt one.
_SESSION_FIELDS = tuple(SessionSettings.model_fields)
_RESPONSE_FIELDS = (*_SESSION_FIELDS, *ResponseFields.model_fields)


def load_scenario(path: Path) -> Scenario:
    """Raises `Mistake`."""
    root = nodes.read_document(path)
    _check_version(root)
    top = nodes.fields(root, _TOP_FIELDS)
    listed = top.get("steps", root)
    if not isinstance(listed, SequenceNode) or not listed.value:
        raise Mistake(listed, "A scenario needs `steps:`, a list with each step after a dash.")
    timeout_s = nodes.seconds(top["timeout"]) if "timeout" in top else DEFAULT_TIMEOUT_S
    if not timeout_s:
        raise Mistake(top["timeout"], "The timeout must be above 0.")
    script = [_step(node, path.parent) for node in listed.value]
    _check_order(script)
    if "session" not in top:
        return Scenario(path, script, timeout_s)
    settings = nodes.json_object(top["session"], _SESSION_FIELDS)
    return Scenario(path, script, timeout_s, settings, nodes.line_of(top["session"]))


def _check_version(root: Node) -> None:
    version = nodes.fields(root).get("version") if isinstance(root, MappingNode) else None
    if version is None:
        raise Mistake(root, f"A scenario begins with `version: {VERSION}`.")
    if (word := nodes.text(version)) not in ("1", "1.0"):
        message = f"This release reads scenarios of version {VERSION}, not {word!r}."
        raise Mistake(version, f"{message} A later version needs a later Antiphon.")


def _check_order(script: list[ScenarioStep]) -> None:
    for step in script:
        if step.name in ("expect_speaking", "expect_reply"):
            return
        if step.name in ("play", "expect_heard"):
            message = f"{step.name} needs a reply. Put expect_speaking or expect_reply before it."
            raise Mistake(step.line, message)


def _step(node: Node, folder: Path) -> ScenarioStep:
    if isinstance(node, MappingNode) and len(node.value) == 1:
        key, value = node.value[0]
    elif isinstance(node, ScalarNode):
        key, value = node, ScalarNode("", "", node.start_mark)
    else:
        raise Mistake(node, "Each step has its own dash, and its fields are indented under it.")
    name = nodes.require_known(key, ("say", *_SIMPLE, *_WORDED), "step")
    line = nodes.line_of(key)
    if name in _WORDED:
        known, build = _WORDED[name]
        on_model = _worded_fields(value, (*known, "on_simulator"))
        on_simulator = on_model.pop("on_simulator", None)
        expected = build(on_model)
        if on_simulator is None:
            return ScenarioStep(line, name, expected, expected)
        kept = {field: on_model[field] for field in on_model if field not in _WORDING_FIELDS}
        return ScenarioStep(line, name, expected, build(kept | _worded_fields(on_simulator, known)))
    action = _say(value, folder) if name == "say" else _SIMPLE[name](value)
    return ScenarioStep(line, name, action, action)


def _say(node: Node, folder: Path) -> Action:
    is_name = isinstance(node, ScalarNode)
    given = {"file": node} if is_name else nodes.fields(node, ("file", "from", "to"))
    name = nodes.text(given["file"]) if "file" in given else ""
    if not name or "\0" in name:
        raise Mistake(node, "Name the audio file to say, as in `say: hello.wav`.")
    try:
        samples = read_audio(folder / name.replace("\\", "/"), rate_hz=RATE_HZ)
    except AudioFileError as error:
        raise Mistake(given["file"], f"{folder / name}: {error}") from None
    start = round(nodes.seconds(given["from"]) * RATE_HZ) if "from" in given else 0
    end = round(nodes.seconds(given["to"]) * RATE_HZ) if "to" in given else len(samples)
    if not len(samples[start:end]):
        message = f"There is no audio in that span. {name} lasts {len(samples) / RATE_HZ:.2f}s."
        raise Mistake(node, message)
    return partial(ScenarioPlayer.say, samples=samples[start:end])


def _bare(action: Action) -> Callable[[Node], Action]:
    def parse(node: Node) -> Action:
        if not nodes.is_null(node):
            raise Mistake(node, "This step takes no value.")
        return action

    return parse


def _type(node: Node) -> Action:
    if not (text := nodes.text(node)):
        raise Mistake(node, "Give the text to type, as in `type: Hello`.")
    item = {"type": "message", "role": "user", "content": [{"type": "input_text", "text": text}]}
    return partial(ScenarioPlayer.send, event={"type": "conversation.item.create", "item": item})


def _respond(node: Node) -> Action:
    response = nodes.json_object(node, _RESPONSE_FIELDS)
    return partial(ScenarioPlayer.send, event={"type": "response.create", "response": response})


def _play(node: Node) -> Action:
    whole = nodes.is_null(node) or nodes.text(node) == "all"
    return partial(
        ScenarioPlayer.play, until_ms=None if whole else round(nodes.seconds(node) * 1000)
    )


def _event(node: Node) -> Event:
    event = {"type": nodes.text(node)} if isinstance(node, ScalarNode) else nodes.json_object(node)
    if not event.get("type") or not isinstance(event["type"], str):
        raise Mistake(node, "An event needs its `type`.")
    return event


def _worded_fields(node: Node, known: tuple[str, ...]) -> dict[str, Node]:
    is_text = isinstance(node, ScalarNode) and bool(node.value or node.style)
    return {"text": node} if is_text else nodes.fields(node, known)


def _wording(given: dict[str, Node]) -> Wording:
    return Wording(
        text=nodes.text(given["text"]) if "text" in given else None,
        contains=_phrases(given["contains"]) if "contains" in given else (),
        lacks=_phrases(given["lacks"]) if "lacks" in given else (),
        min_words=nodes.count(given["min_words"]) if "min_words" in given else None,
        max_words=nodes.count(given["max_words"]) if "max_words" in given else None,
    )


def _phrases(node: Node) -> tuple[str, ...]:
    for phrase in nodes.items(node):
        if not words_of(nodes.text(phrase)):
            raise Mistake(phrase, "This holds no words, and only words are compared.")
    return tuple(map(nodes.text, nodes.items(node)))


def _expect_reply(given: dict[str, Node]) -> Action:
    status, tokens = given.get("status"), given.get("output_tokens")
    return partial(
        ScenarioPlayer.expect_reply,
        wording=_wording(given),
        status=nodes.require_known(status, _STATUSES, "status") if status else "completed",
        output_tokens=nodes.count(tokens) if tokens else None,
    )


_SIMPLE: dict[str, Callable[[Node], Action]] = {
    "pause": lambda node: partial(ScenarioPlayer.pause, duration_s=nodes.seconds(node)),
    "wait": lambda node: partial(ScenarioPlayer.wait, duration_s=nodes.seconds(node)),
    "commit": _bare(partial(ScenarioPlayer.send, event={"type": "input_audio_buffer.commit"})),
    "type": _type,
    "respond": _respond,
    "play": _play,
    "disconnect": lambda node: partial(
        ScenarioPlayer.disconnect, duration_s=0 if nodes.is_null(node) else nodes.seconds(node)
    ),
    "send": lambda node: partial(ScenarioPlayer.send, event=_event(node)),
    "expect_speaking": _bare(partial(ScenarioPlayer.expect_speaking)),
    "expect_listening": _bare(partial(ScenarioPlayer.expect_listening)),
    "expect_event": lambda node: partial(ScenarioPlayer.expect_event, pattern=_event(node)),
}
_WORDED: dict[str, tuple[tuple[str, ...], Callable[[dict[str, Node]], Action]]] = {
    "expect_transcript": (
        _WORDING_FIELDS,
        lambda given: partial(ScenarioPlayer.expect_transcript, wording=_wording(given)),
    ),
    "expect_reply": (_REPLY_FIELDS, _expect_reply),
    "expect_heard": (
        _WORDING_FIELDS,
        lambda given: partial(ScenarioPlayer.expect_heard, wording=_wording(given)),
    ),
}
