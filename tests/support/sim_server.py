"""A server on the simulator whose steps take no time."""

import json

from tests.support.polling import until
from tests.support.server import DEADLINE_S, serving

RATE_HZ = 24_000


def sim_flags(**options):
    return "--sim-options", json.dumps({"step_ms": 0, **options})


def simulating(*flags, timeouts=None, **options):
    return serving(*flags, *sim_flags(**options), **(timeouts or {}))


async def gauge_reaches(server, name, value):
    async def reached():
        return await server.metric(name) == value

    await until(reached, DEADLINE_S)


def reply_text(response):
    return "".join(
        part.get("transcript") or part.get("text") or ""
        for item in response["output"]
        for part in item["content"]
    )
