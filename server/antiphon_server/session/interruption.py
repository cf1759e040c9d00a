"""Where in a reply the caller spoke, and how the reply goes on if that was not meant to stop it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice, takewhile

from antiphon_engine.contract.engine import Message, ReplyRequest
from antiphon_server.session.context import Context
from antiphon_server.session.items import Item, MessageItem
from antiphon_server.session.judges import OverlapJudge, ReplyPlace
from antiphon_server.session.response import ResponseOptions

_CARRY_ON_NOTE = "(A noise cut you off. Go on from your last word, and repeat nothing.)"
_RECENT_ITEMS = 8


def reply_place(context: Context) -> ReplyPlace:
    text, sent_ms, unplayed_ms = "", 0, context.unplayed_ms
    for item in islice(reversed(context.conversation.items), _RECENT_ITEMS):
        if isinstance(item, MessageItem) and item.playback and sent_ms <= unplayed_ms:
            text = f"{item.parts[0].text} {text}"
            sent_ms += item.playback.sent_ms
    place = max(0, len(text) - len(text) * unplayed_ms // max(sent_ms, 1))
    return ReplyPlace(text[:place], text[place:])


@dataclass(frozen=True, slots=True)
class Interruption:
    """What speech has cut short, kept until the next reply opens."""

    messages: list[MessageItem]
    options: ResponseOptions
    was_written: bool
    """The language model had finished, so all of the text is known."""
    last_item: Item

    def was_false(self, items: list[Item], judge: OverlapJudge) -> bool:
        """Nothing has been said since that calls for an answer, and some of the reply is left."""
        place = ReplyPlace(self.messages[0].heard_text, " ".join(self._unheard()))
        since = takewhile(lambda item: item is not self.last_item, reversed(items))
        is_left = not self.was_written or any(map(str.isalnum, place.unplayed))
        return is_left and all(
            isinstance(item, MessageItem) and judge.was_false_stop(item.heard_text, place)
            for item in since
        )

    def carry_on(self, request: ReplyRequest) -> ReplyRequest:
        if self.was_written:
            return replace(request, recite=" ".join(self._unheard()).strip())
        return replace(request, history=(*request.history, Message("user", _CARRY_ON_NOTE)))

    def _unheard(self) -> Iterator[str]:
        for message in self.messages:
            yield (message.parts[0].text or "").removeprefix(message.heard_text).strip()
