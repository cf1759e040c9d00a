"""Drops old history, and shortens tool results, when a prompt outgrows the model's context."""

from bisect import bisect_right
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
_MIN_RESULT_CHARS = 200
_CUT_NOTE = " [The rest of this result was cut to fit the context.]"


class Truncation:
    """How much of one request's history is left out. Only the model can count its tokens."""

    def __init__(self, request: ReplyRequest, dropped_before: Sequence[HistoryEntry] = ()) -> None:
        self._request = request
        self._groups = _droppable_groups(request.history)
        self._count = 0
        self._max_result_chars: int | None = None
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
        return replace(self._request, history=tuple(map(self._shortened, kept)))

    def _shortened(self, entry: HistoryEntry) -> HistoryEntry:
        limit = self._max_result_chars
        if limit and isinstance(entry, FunctionResult) and len(entry.output) > limit:
            return replace(entry, output=entry.output[: limit - len(_CUT_NOTE)] + _CUT_NOTE)
        return entry

    def cut_more(self, refusal: ContextLengthExceeded) -> bool:
        """Aim below the limit that `request` broke. False if nothing more may go."""
        history = self._request.history
        keep = _TARGET_FILL
        if refusal.prompt_tokens and refusal.limit_tokens:
            keep *= min(refusal.limit_tokens / refusal.prompt_tokens, 1)
        prompt_chars = len(self._request.instructions) + sum(map(_chars, self.request.history))
        excess_chars = prompt_chars * (1 - keep)
        following = self._groups[self._count][0] if self._count < len(self._groups) else None
        is_old = (
            following is not None
            and following < _question(history)
            and _role(history[following]) != "system"
        )
        if not is_old and self._shorten_results(excess_chars):
            return True
        if following is not None:
            self._drop(excess_chars)
        return following is not None

    def _shorten_results(self, excess_chars: float) -> bool:
        """Cut the longest results to one length. False if all are as short as they may be."""
        sizes = [len(e.output) for e in self.request.history if isinstance(e, FunctionResult)]
        limits = range(_MIN_RESULT_CHARS, max(sizes, default=0))
        if not limits:
            return False
        fitting = bisect_right(
            limits, sum(sizes) - excess_chars, key=lambda limit: sum(min(limit, n) for n in sizes)
        )
        self._max_result_chars = limits[max(fitting - 1, 0)]
        return True

    def _drop(self, excess_chars: float) -> None:
        history = self._request.history
        question, first = _question(history), self._groups[self._count][0]
        while True:
            excess_chars -= sum(_chars(history[index]) for index in self._groups[self._count])
            self._count += 1
            if self._count == len(self._groups):
                return
            following = self._groups[self._count][0]
            role = _role(history[following])
            # Slack is not worth the latest question, what followed it, or a system message.
            # Otherwise stop at a user's message, since many chat templates demand one first.
            if first < question <= following or role == "system":
                return
            if excess_chars <= 0 and (role == "user" or following > question):
                return


def _question(history: Sequence[HistoryEntry]) -> int:
    """The index of the user's latest message, or -1."""
    asked = (index for index, entry in enumerate(history) if _role(entry) == "user")
    return max(asked, default=-1)


def _droppable_groups(history: Sequence[HistoryEntry]) -> list[list[int]]:
    """Indices of entries that go together, in the order of their going: system messages last."""
    groups: dict[int | str, list[int]] = {}
    for index, entry in enumerate(history):
        groups.setdefault(index if isinstance(entry, Message) else entry.call_id, []).append(index)
    staying = {len(history) - 1}
    # Results are no use without the question that they answer.
    question = _question(history)
    if any(isinstance(entry, FunctionResult) for entry in history[question + 1 :]):
        staying.add(question)
    droppable = [group for group in groups.values() if group[-1] not in staying]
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
