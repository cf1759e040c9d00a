"""Finds a replica by its name.

Ray routes nothing to a replica that is stopping, though its calls go on for minutes and must still
be hung up or transferred. Ray's own list of actors has it until it ends.
"""

import asyncio

import ray

from antiphon_server.hosting.relay import NotTaken

_DEADLINE_S = 10


async def address_of(replica: str | None) -> tuple[str, int] | None:
    """Where a replica's server listens, or None if it is gone. Raises `NotTaken` if it is late."""
    try:
        async with asyncio.timeout(_DEADLINE_S):
            actor = await asyncio.to_thread(_actor_of, replica)
            stats = await actor.record_routing_stats.remote()
    except TimeoutError:
        raise NotTaken from None
    except (LookupError, ValueError, ray.exceptions.RayError):
        return None
    address: tuple[str, int] | None = stats.get("address")
    return address


def _actor_of(replica: str | None) -> ray.actor.ActorHandle:
    """Its name is SERVE_REPLICA::APPLICATION#DEPLOYMENT#REPLICA, in the proxy's namespace."""
    names = [name for name in ray.util.list_named_actors() if name.endswith(f"#{replica}")]
    return ray.get_actor(names[0])
