"""How an engine shows its work to a session's trace. With no trace, none of this does anything."""

from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import AbstractContextManager, aclosing
from contextvars import ContextVar
from typing import Literal, Protocol, TypeAlias, TypeVar

from antiphon_engine.contract.engine import ReplyRequest

_T = TypeVar("_T")

PartName: TypeAlias = Literal["language model", "voice"]


class TracedCall(Protocol):
    @property
    def headers(self) -> Mapping[str, str]: ...

    def note_output(self, output: object) -> None: ...


class SessionTrace(Protocol):
    @property
    def headers(self) -> Mapping[str, str]:
        """The trace's headers, for a request to a back end that listens."""

    def call(self, part: PartName) -> AbstractContextManager[TracedCall]: ...


session_trace_var: ContextVar[SessionTrace | None] = ContextVar("session_trace", default=None)
prompt_listener_var: ContextVar[Callable[[str, ReplyRequest], None] | None] = ContextVar(
    "prompt_listener", default=None
)
"""Gets a reply's id, and its request as the model took it, at the model's first output."""
_call_var: ContextVar[TracedCall | None] = ContextVar("traced_call", default=None)


def trace_headers() -> Mapping[str, str]:
    """What a request to a back end carries, so that its own spans and logs join the trace."""
    origin = _call_var.get() or session_trace_var.get()
    return origin.headers if origin else {}


def traced(part: PartName, outputs: AsyncGenerator[_T]) -> AsyncGenerator[_T]:
    """One call to a part, as a span."""
    trace = session_trace_var.get()
    return _in_span(trace, part, outputs) if trace else outputs


async def _in_span(
    trace: SessionTrace, part: PartName, outputs: AsyncGenerator[_T]
) -> AsyncGenerator[_T]:
    with trace.call(part) as call:
        # Never reset: the task that reads a part asks no other back end before its next call.
        _call_var.set(call)
        async with aclosing(outputs):
            async for output in outputs:
                call.note_output(output)
                yield output
