"""The refusals that a caller may try again after."""

from antiphon_server.session.errors import Refused


class Unavailable(Refused):
    """The server cannot take this work now."""


class KeyFull(Unavailable):
    """The server may have room, but not for this key."""
