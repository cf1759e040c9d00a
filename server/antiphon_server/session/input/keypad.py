"""A telephone's keys. A string of them is one turn, which holds the floor as speech does."""

from antiphon_engine.contract.ids import new_id
from antiphon_server.session import events
from antiphon_server.session.commands import PressKey
from antiphon_server.session.context import Context
from antiphon_server.session.items import ContentPart, MessageItem
from antiphon_server.session.output.replies import Replies

_MAX_KEYS = 64
_NOTE = "(Pressed on the keypad: {})"


class Keypad:
    def __init__(self, context: Context, replies: Replies) -> None:
        self._context = context
        self._replies = replies

    def press(self, key: PressKey) -> None:
        context = self._context
        context.emit(events.KeyPressed(key.digit, key.received_at))
        if not context.keys:
            self._replies.barge_in()
        context.keys += key.digit
        if key.digit == "#" or len(context.keys) == _MAX_KEYS:
            self.end_string()

    def end_string(self) -> None:
        context = self._context
        keys, context.keys = context.keys, ""
        if keys:
            part = ContentPart("input_text", _NOTE.format(keys))
            context.conversation.insert(item := MessageItem(new_id("item"), "user", [part]))
            context.announce(item)
            self._replies.answer_turn()
