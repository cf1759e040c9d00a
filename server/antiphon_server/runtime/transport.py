"""The seam between a session and the protocols that reach it."""

from typing import Protocol

from antiphon_server.session.events import SessionEvent


class Transport(Protocol):
    """Gives a runner commands, and takes its events. A session may have several at once."""

    @property
    def quiet_since_s(self) -> float | None:
        """The loop's time at which the caller last gave input, or None if it is not idle."""

    async def run(self) -> None:
        """Submit commands, in a task that the session owns. Returning leaves the session.

        After `SessionEnded` this has a few seconds to deliver what is left, and is then
        cancelled. It is never called if the session ends before its engine is ready.
        """

    def on_event(self, event: SessionEvent) -> None:
        """Take one of the session's events.

        Must not wait or submit. The last event is always `SessionEnded`.
        """

    async def wait_for_room(self, *, for_reply: bool) -> None:
        """Holds up a reply, or else the input and its transcripts, while the caller is behind."""
