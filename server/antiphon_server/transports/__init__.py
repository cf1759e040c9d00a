"""Each transport turns one protocol into a session's commands and events."""
