"""A `HostedModel` that sends each message back, for the tests of the model's process."""

import math
from collections import Counter

from antiphon_engine.contract.errors import StartupError
from antiphon_engine.host.messages import HostKind
from antiphon_engine.host.process import serve

ECHO = HostKind.FIRST_OF_MODEL


class Echo:
    strained_late_s = 1

    def __init__(self, options):
        if "fault" in options:
            raise StartupError(options["fault"])
        self.description, self.slots = options, options["slots"]
        self.counts, self._news = Counter(), []

    def wait_s(self, now_s):
        return math.inf

    def step(self, now_s):
        return None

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
