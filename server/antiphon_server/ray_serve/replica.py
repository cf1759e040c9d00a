"""The deployment: each replica is a whole server, workers included, on a port of its own."""

import asyncio
import contextlib
import dataclasses
import logging
import os
import time
from typing import cast

import ray
from fastapi import FastAPI
from pydantic import BaseModel, ConfigDict, Field
from ray import serve
from starlette.types import ASGIApp, Receive, Scope, Send

from antiphon_engine.contract.errors import StartupError
from antiphon_server.hosting.process import build_server, prepare_process, start_server
from antiphon_server.hosting.server import hosted, listen
from antiphon_server.ray_serve.gateway import OFFER, Offer
from antiphon_server.ray_serve.metrics import MetricsExport
from antiphon_server.setup.config import Config
from antiphon_server.setup.flags import parse_config

log = logging.getLogger(__name__)

_GATEWAY_VARIABLE = "RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH"
_TICK_S = 1.0


class ReplicaArgs(BaseModel):
    """The application's `args` in the Ray config."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    restart_s: float = Field(default=180, ge=0)
    """How long the engine may take to restart by itself before the replica is replaced."""
    linger_s: float = Field(default=600, ge=0)
    """How long a replica that is told to stop lets its calls go on, before it drains them."""


class Antiphon:
    # Ray awaits a constructor and a destructor that are coroutines.
    async def __init__(self, args: ReplicaArgs) -> None:  # type: ignore[misc]
        self._lifetime = contextlib.AsyncExitStack()
        self._args = args
        self._name: str = serve.get_replica_context().replica_id.unique_id
        self._down_since_s: float | None = None
        _is_stopping()  # A Ray that lacks this must fail now, and not at the first scale-down.
        config = _read_config()
        prepare_process(config)
        on_this_node = dataclasses.replace(config, host=ray.util.get_node_ip_address(), port=0)
        listener = self._lifetime.enter_context(listen(on_this_node))
        self._address = listener.getsockname()[:2]
        self._process = build_server(config, self._name)
        self._process.webrtc_ports = None  # Ray's proxies carry no UDP.
        self._service = self._process.service
        server = await self._lifetime.enter_async_context(hosted(self._process, listener))
        self._app = cast(FastAPI, server.config.app)
        await start_server(self._process)
        self._lifetime.callback(asyncio.create_task(self._watch()).cancel)
        log.info("Ready for up to %d sessions", self._service.admission.max_sessions)

    async def __del__(self) -> None:
        await self._lifetime.aclose()

    async def __serve_build_asgi_app__(self) -> ASGIApp:
        async def answer(scope: Scope, receive: Receive, send: Send) -> None:
            if OFFER not in scope:
                await self._app(scope, receive, send)
                return
            offer = Offer(self._name, self._address, self._service.admission.has_room())
            await send({"type": "websocket.accept", OFFER: offer})
            await receive()  # The gateway says nothing until the call is over.
            await send({"type": "websocket.close", "code": 1000})

        return answer

    async def check_health(self) -> None:
        if self._engine_is_lost():
            raise RuntimeError(f"The engine has been down for over {self._args.restart_s:g} s.")

    async def record_routing_stats(self) -> dict[str, object]:
        return {"has_room": self._service.admission.has_room(), "address": self._address}

    def _engine_is_lost(self) -> bool:
        if self._service.engine.healthy:
            self._down_since_s = None
            return False
        self._down_since_s = self._down_since_s or time.monotonic()
        return time.monotonic() - self._down_since_s >= self._args.restart_s

    async def _watch(self) -> None:
        """Drain the server once the replica is stopping.

        Ray waits for open sockets and then kills the process, so they must be ended in time.
        """
        export = MetricsExport(self._name)
        while not _is_stopping():
            export.update(await self._process.scrape())
            await asyncio.sleep(_TICK_S)
        log.info("Stopping: calls may go on for %g s", self._args.linger_s)
        drain_at_s = time.monotonic() + self._args.linger_s
        # With no engine the calls are over anyway, and the replacement is waiting for this GPU.
        while time.monotonic() < drain_at_s and self._service.engine.healthy:
            export.update(await self._process.scrape())
            await asyncio.sleep(_TICK_S)
        await self._process.drain()


def build(args: ReplicaArgs) -> serve.Application:
    return serve.deployment(serve.ingress()(Antiphon)).bind(args)


def _read_config() -> Config:
    if not os.environ.get(_GATEWAY_VARIABLE):
        raise StartupError(
            f"Ray's proxies need {_GATEWAY_VARIABLE}. Keep `controller_options` as it is in "
            "deploy/ray.yaml. If Serve was already running, run `serve shutdown` first."
        )
    try:
        config = parse_config([])
    except SystemExit:
        raise StartupError("An ANTIPHON_ variable is wrong. The replica's log names it.") from None
    # A replica cannot see where the proxies listen, and Ray's default is every address.
    if not (config.needs_key or config.allow_no_key):
        raise StartupError(
            "Anyone who can reach Ray's proxy could use this server. Set ANTIPHON_API_KEY on "
            "every node before `ray start`, or ANTIPHON_KEYS_FILE, or ANTIPHON_ALLOW_NO_KEY=1 if "
            "that is what you want."
        )
    return config


def _is_stopping() -> bool:
    """Whether Ray is stopping this replica.

    Ray tells a replica nothing until its last socket has closed, so this reads Ray's flag.
    """
    [actor] = ray._private.worker.global_worker.actors.values()
    return bool(actor._replica_impl._shutting_down)
