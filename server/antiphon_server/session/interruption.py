"""How a reply goes on after speech that was not meant to stop it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import takewhile

from antiphon_engine.contract.engine import Message, ReplyRequest
from antiphon_server.session.items import Item, MessageItem
from antiphon_server.session.judges import OverlapJudge, ReplyPlace
from antiphon_server.session.response import ResponseOptions

_CARRY_ON_NOTE = "(A noise cut you off. Go on from your last word, and repeat nothing.)"


@dataclass(frozen=True, slots=True)
class Interruption:
    """What speech has cut short, kept until the next reply opens."""

    messages: list[MessageItem]
    options: ResponseOptions
    was_written: bool
    """The language model had finished, so all of the text is known."""
    last_item_id: str

    def was_false(self, items: list[Item], judge: OverlapJudge) -> bool:
        """Nothing has been said since that calls for an answer, and some of the reply is left."""
        place = ReplyPlace(self.messages[0].heard_text, " ".join(self._unheard()))
        since = takewhile(lambda item: item.id != self.last_item_id, reversed(items))
        is_left = not self.was_written or any(map(str.isalnum, place.unplayed))
        return is_left and all(
            isinstance(item, MessageItem)
            and not any(part.kind == "input_text" for part in item.parts)
            and judge.was_false_stop(item.heard_text, place)
            for item in since
        )

    def carry_on(self, request: ReplyRequest) -> ReplyRequest:
        if self.was_written:
            return replace(request, recite=" ".join(self._unheard()).strip())
        return replace(request, history=(*request.history, Message("user", _CARRY_ON_NOTE)))

    def _unheard(self) -> Iterator[str]:
        for message in self.messages:
            yield (message.parts[0].text or "").removeprefix(message.heard_text).strip()
