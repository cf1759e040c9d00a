"""A dialect translates between what a client speaks and OpenAI Realtime GA."""

from antiphon_server.transports.common.parsing import Json


class Dialect:
    """GA itself. One instance lives as long as its session, across resumes.

    The outbox adds `event_id`, and `server_event_seq` in a session that can resume, to each
    event that `outbound` returns.
    """

    def __init__(self, *, extensions: bool = False) -> None:
        self.default_session: Json = {}
        """Where this dialect's defaults differ from OpenAI's, as a session update."""
        self.client_speaks_first = False
        """No session opens until the first event shows that the client is not resuming."""
        self.extensions = extensions
        """The client takes events that are not OpenAI's, and may resume."""

    def inbound(self, event: Json) -> list[Json]:
        """The GA events that a client's event stands for. May raise `Refused`."""
        return [event]

    def outbound(self, event: Json) -> list[Json]:
        """What the client gets for a GA event."""
        return [event]
