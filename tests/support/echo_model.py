"""A `HostedModel` that sends each message back, for the tests of the model's process."""

from collections import Counter

from antiphon_engine.contract.errors import StartupError
from antiphon_engine.host.messages import HostKind
from antiphon_engine.host.process import serve

ECHO = HostKind.FIRST_OF_MODEL


class Echo:
    busy = holds_output = False
    strained_step_s = 1
    late_s = 0

    def __init__(self, options):
        if "fault" in options:
            raise StartupError(options["fault"])
        self.description, self.slots = options, options["slots"]
        self.counts, self._news = Counter(), []

    def apply(self, kind, stream_id, payload):
        self._news = [news for news in self._news if kind == ECHO or news[1] != stream_id]
        if kind == ECHO:
            self.counts["echoes"] += 1
            self._news.append((ECHO, stream_id, payload))

    def report(self, now_s):
        news, self._news = self._news, []
        return news


if __name__ == "__main__":
    serve(Echo, repr)
