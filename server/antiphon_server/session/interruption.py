"""Whether speech over a reply is meant to stop it, and how a reply goes on if it was not."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice, takewhile

from antiphon_engine.contract.engine import Message, ReplyRequest
from antiphon_server.session.backchannel import PROMPT, has_words, takes_the_turn
from antiphon_server.session.context import Context
from antiphon_server.session.items import Item, MessageItem
from antiphon_server.session.response import ResponseOptions

_CARRY_ON_NOTE = "(A noise cut you off. Go on from your last word, and repeat nothing.)"
# The stretches of the reply's text, around the word now playing, that matter to a verdict. A voice
# says about 16 characters a second, and the verdict comes about a second after the speech began.
_QUESTION_CHARS = (30, 20)
_ECHO_CHARS = (80, 30)
_QUESTION_MARKS = frozenset("?\uff1f\u061f")
_RECENT_ITEMS = 8


def is_meant(transcript: str, context: Context, *, was_echo: bool, reply_goes_on: bool) -> bool:
    """The verdict on an utterance that was too short to interrupt by its length alone."""
    echoed = ""
    if was_echo:
        echoed = transcript
    elif context.echo and context.echo.line_echoes:
        echoed = _now_playing(context, *_ECHO_CHARS)
    if takes_the_turn(transcript, echoed):
        return True
    return has_words(transcript, echoed) and (_is_asked(context) or not reply_goes_on)


def overlap_prompt(context: Context) -> str:
    """For speech that begins over a reply.

    What a recogniser cannot make out, it takes from its prompt. So there is none where an echo
    blurs the caller's words, or where a question makes any answer as likely as a hum.
    """
    line_echoes = context.echo is not None and context.echo.line_echoes
    return "" if line_echoes or _is_asked(context) else PROMPT


def _is_asked(context: Context) -> bool:
    return not _QUESTION_MARKS.isdisjoint(_now_playing(context, *_QUESTION_CHARS))


def _now_playing(context: Context, chars_before: int, chars_after: int) -> str:
    text, sent_ms, unplayed_ms = "", 0, context.unplayed_ms
    for item in islice(reversed(context.conversation.items), _RECENT_ITEMS):
        if isinstance(item, MessageItem) and item.playback and sent_ms <= unplayed_ms:
            text = f"{item.parts[0].text} {text}"
            sent_ms += item.playback.sent_ms
    place = max(0, len(text) - len(text) * unplayed_ms // max(sent_ms, 1))
    return text[max(0, place - chars_before) : place + chars_after]


@dataclass(frozen=True, slots=True)
class Interruption:
    """What speech has cut short, kept until the next reply opens."""

    messages: list[MessageItem]
    options: ResponseOptions
    was_written: bool
    """The language model had finished, so all of the text is known."""
    last_item: Item

    def was_false(self, items: list[Item]) -> bool:
        """Nothing has been said since that calls for an answer."""
        heard = self.messages[0].heard_text[-_QUESTION_CHARS[0] :]
        is_answer = takes_the_turn if _QUESTION_MARKS.isdisjoint(heard) else has_words
        since = takewhile(lambda item: item is not self.last_item, reversed(items))
        if any(not isinstance(item, MessageItem) or is_answer(item.heard_text) for item in since):
            return False
        return not self.was_written or any(map(has_words, self._unheard()))

    def carry_on(self, request: ReplyRequest) -> ReplyRequest:
        if self.was_written:
            return replace(request, recite=" ".join(self._unheard()).strip())
        return replace(request, history=(*request.history, Message("user", _CARRY_ON_NOTE)))

    def _unheard(self) -> Iterator[str]:
        for message in self.messages:
            yield (message.parts[0].text or "").removeprefix(message.heard_text).strip()
