"""Texts that wait to be said as they stand, such as an agent's greeting."""

from collections import deque

from antiphon_engine.contract.engine import Message
from antiphon_server.session.context import Context
from antiphon_server.session.conversation import history_of
from antiphon_server.session.output.reply import Origin, Reply

_MAX_WAITING = 4


class Recitals:
    """Each becomes the main reply as soon as there is none."""

    def __init__(self, context: Context) -> None:
        self.waiting: deque[str] = deque(maxlen=_MAX_WAITING)
        self._context = context
        self._has_greeted = False
        self._greeting_can_answer = False

    def say(self, text: str) -> None:
        context = self._context
        if text.strip() and context.engine_info.reads_text and context.settings.type == "realtime":
            self.waiting.append(text)

    def greet(self) -> None:
        if (agent := self._context.settings.agent) and not self._has_greeted:
            self._has_greeted = True
            self.say(agent.greeting)
            self._greeting_can_answer = bool(self.waiting)

    def drop(self) -> None:
        self.waiting.clear()
        self._greeting_can_answer = False

    def answer_with_greeting(self, reply: Reply) -> bool:
        """Let the greeting stand for a client's request that the model speak first, if this is one.

        Many clients begin with such a request, and the caller would be greeted twice.
        """
        is_plain = reply.input is None and not reply.options.out_of_band
        if not (self._greeting_can_answer and reply.origin is Origin.CLIENT and is_plain):
            return False
        self._greeting_can_answer = False
        history = history_of(self._context.conversation.items)
        return all(isinstance(entry, Message) and entry.role == "assistant" for entry in history)
