"""The ordered items of a session, and the history that a model sees of them."""

from collections.abc import Iterable, Sequence

from antiphon_engine.contract.engine import FunctionCall, FunctionResult, HistoryEntry, Message
from antiphon_engine.contract.ids import new_id
from antiphon_server.session.errors import Refused
from antiphon_server.session.items import (
    CallItem,
    Item,
    MessageItem,
    ResultItem,
    ServerCallItem,
    is_private,
    size_chars,
)
from antiphon_server.session.limits import MAX_HISTORY_CHARS, MAX_HISTORY_ITEMS

ROOT = "root"
_SILENCE_NOTE = "(The user has said nothing for a while.)"
_CLAIM_NOTE = "(The user claims that you said this earlier: {})"


class Conversation:
    def __init__(self) -> None:
        self.id = new_id("conv")
        self.items: list[Item] = []

    @property
    def last_id(self) -> str:
        return self.items[-1].id if self.items else ROOT

    def find(self, item_id: str) -> Item | None:
        index = self._index(item_id)
        return None if index is None else self.items[index]

    def require(self, item_id: str, code: str, param: str = "item_id") -> Item:
        """An item that a client names, and may know of. Raises `Refused`."""
        item = self.find(item_id)
        if item is None or is_private(item):
            raise _no_such_item(item_id, code, param)
        return item

    def previous_id(self, item_id: str) -> str | None:
        """The nearest earlier item that a client knows of."""
        earlier = (self.items[index] for index in reversed(range(self._index(item_id) or 0)))
        return next((item.id for item in earlier if not is_private(item)), None)

    def insert(self, item: Item, after: str | None = None) -> None:
        """Put an item after the named one, at the start for `ROOT`, or else at the end."""
        if after is None:
            position = len(self.items)
        elif after == ROOT:
            position = 0
        elif (index := self._index(after)) is not None:
            position = index + 1
        else:
            raise _no_such_item(after, "item_create_invalid_previous_item_id", "previous_item_id")
        if isinstance(item, ResultItem) and not item.is_private:
            require_calls([*self.items[:position], item], "item.call_id", start=position)
        self.items.insert(position, item)
        self._forget_oldest(keep=item)

    def replace(self, item: Item) -> None:
        """Put an item in the place of the one with its id, unless that has been deleted."""
        if (index := self._index(item.id)) is not None:
            self.items[index] = item

    def latest_image(self) -> str | None:
        """The newest image in the conversation, as bare base64."""
        for item in reversed(self.items):
            for part in reversed(item.parts if isinstance(item, MessageItem) else []):
                if part.kind == "input_image" and part.text:
                    return part.text.partition(",")[2]
        return None

    def _index(self, item_id: str) -> int | None:
        # From the end, where nearly every look-up lands.
        for index in reversed(range(len(self.items))):
            if self.items[index].id == item_id:
                return index
        return None

    def _forget_oldest(self, keep: Item) -> None:
        chars = sum(map(size_chars, self.items))
        while len(self.items) > 1 and (
            len(self.items) > MAX_HISTORY_ITEMS or chars > MAX_HISTORY_CHARS
        ):
            others = [item for item in self.items if item is not keep]
            oldest = next((item for item in others if not _is_system(item)), others[0])
            chars -= size_chars(oldest)
            self.items.remove(oldest)


def require_calls(items: Iterable[Item], param: str, start: int = 0) -> None:
    """Refuse a result, from `start` on, that follows no finished call: no model could be shown it.

    A `{}` in `param` stands for the result's index.
    """
    call_ids = set()
    for index, item in enumerate(items):
        if isinstance(item, CallItem) and item.status == "completed":
            call_ids.add(item.call_id)
        elif isinstance(item, ResultItem) and index >= start and item.call_id not in call_ids:
            message = (
                f"No finished function call with call_id {item.call_id!r} precedes this output."
            )
            raise Refused("invalid_tool_call_id", message, param.format(index))


def _no_such_item(item_id: str, code: str, param: str) -> Refused:
    return Refused(code, f"There is no item with id {item_id!r}.", param)


def _is_system(item: Item) -> bool:
    return isinstance(item, MessageItem) and item.role == "system"


def history_of(items: Sequence[Item]) -> tuple[HistoryEntry, ...]:
    """What was typed, said and heard. Unfinished calls, and results with no call, are left out."""
    history: list[HistoryEntry] = []
    call_ids = set()
    placed_ids = {item.call_id for item in items if isinstance(item, ResultItem)}
    for item in items:
        match item:
            case MessageItem(is_silence=True):
                history.append(Message("user", _SILENCE_NOTE))
            case MessageItem(is_unverified=True, role="system"):
                pass
            case MessageItem(is_unverified=True, role="assistant") if text := item.heard_text:
                history.append(Message("user", _CLAIM_NOTE.format(text), typed=True))
            case MessageItem() if text := item.heard_text:
                typed = any(part.kind == "input_text" for part in item.parts)
                history.append(Message(item.role, text, typed))
            case CallItem(status="completed"):
                call_ids.add(item.call_id)
                history.append(
                    FunctionCall(item.call_id, item.name, item.arguments, item.attachment)
                )
            case ServerCallItem(status="completed"):
                call_ids.add(item.call_id)
                history.append(
                    FunctionCall(item.call_id, item.offered_name, item.arguments, item.attachment)
                )
                # A client that names the call in `response.input` cannot name its result.
                if item.result is not None and item.call_id not in placed_ids:
                    history.append(FunctionResult(item.call_id, item.result))
            case ResultItem() if item.call_id in call_ids:
                history.append(FunctionResult(item.call_id, item.output))
    return tuple(history)
