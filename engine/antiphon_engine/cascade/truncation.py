"""Drops the oldest history when a prompt outgrows the language model's context."""

from collections.abc import Sequence
from dataclasses import replace

from antiphon_engine.contract.engine import (
    FunctionCall,
    FunctionResult,
    HistoryEntry,
    Message,
    ReplyRequest,
)
from antiphon_engine.contract.errors import ContextLengthExceeded

# Cutting well below the limit leaves room for the reply, and keeps the prompt's prefix, and so
# the model's cache of it, unchanged for several turns.
_TARGET_FILL = 0.7
# Stands for the chat template's tokens around each entry.
_ENTRY_OVERHEAD_CHARS = 16


class Truncation:
    """How much of one request's history is left out. Only the model can count its tokens."""

    def __init__(self, request: ReplyRequest, dropped_before: Sequence[HistoryEntry] = ()) -> None:
        self._request = request
        self._groups = _droppable_groups(request.history)
        self._count = 0
        # A subsequence, because the client may have deleted entries since.
        earlier = iter(dropped_before)
        for group in self._groups:
            if not all(request.history[index] in earlier for index in group):
                break
            self._count += 1

    @property
    def dropped(self) -> list[HistoryEntry]:
        return [self._request.history[i] for group in self._groups[: self._count] for i in group]

    @property
    def request(self) -> ReplyRequest:
        gone = {index for group in self._groups[: self._count] for index in group}
        kept = (entry for index, entry in enumerate(self._request.history) if index not in gone)
        return replace(self._request, history=tuple(kept))

    def drop_more(self, refusal: ContextLengthExceeded) -> bool:
        """Aim below the limit that `request` broke. False if nothing more may go."""
        if self._count == len(self._groups):
            return False
        history = self._request.history
        keep = _TARGET_FILL
        if refusal.prompt_tokens and refusal.limit_tokens:
            keep *= min(refusal.limit_tokens / refusal.prompt_tokens, 1)
        prompt_chars = len(self._request.instructions) + sum(map(_chars, self.request.history))
        excess_chars = prompt_chars * (1 - keep)
        question = max((i for i, entry in enumerate(history) if _role(entry) == "user"), default=-1)
        while True:
            excess_chars -= sum(_chars(history[index]) for index in self._groups[self._count])
            self._count += 1
            if self._count == len(self._groups):
                return True
            following = self._groups[self._count][0]
            role = _role(history[following])
            # Slack is not worth the latest question or a system message. Otherwise stop at a
            # user's message, since many chat templates demand one first.
            if following == question or role == "system":
                return True
            if excess_chars <= 0 and (role == "user" or following > question):
                return True


def _droppable_groups(history: Sequence[HistoryEntry]) -> list[list[int]]:
    """Indices of entries that go together, in the order of their going: system messages last."""
    groups: dict[int | str, list[int]] = {}
    for index, entry in enumerate(history):
        groups.setdefault(index if isinstance(entry, Message) else entry.call_id, []).append(index)
    droppable = [group for group in groups.values() if group[-1] != len(history) - 1]
    return sorted(droppable, key=lambda group: _role(history[group[0]]) == "system")


def _role(entry: HistoryEntry) -> str | None:
    return entry.role if isinstance(entry, Message) else None


def text_of(entry: HistoryEntry) -> str:
    match entry:
        case Message():
            return entry.text
        case FunctionCall():
            return f"{entry.name} {entry.arguments}"
        case FunctionResult():
            return entry.output


def _chars(entry: HistoryEntry) -> int:
    return len(text_of(entry)) + _ENTRY_OVERHEAD_CHARS
