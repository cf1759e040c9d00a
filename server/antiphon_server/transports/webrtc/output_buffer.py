"""A call's output buffer: what is playing, and where a reply was cut."""

import asyncio
import contextlib
from collections.abc import Callable

import numpy as np

from antiphon_engine.audio.pcm import Pcm
from antiphon_server.runtime.runner import Runner
from antiphon_server.session import events
from antiphon_server.session.commands import TruncateItem
from antiphon_server.session.errors import Refused
from antiphon_server.transports.media.player import RealtimePlayer
from antiphon_server.transports.webrtc.channel import channels_of


class OutputBuffer:
    def __init__(self, runner: Runner, rate_hz: int) -> None:
        self._runner = runner
        self._pacer = RealtimePlayer(rate_hz)
        self._item_ids: dict[str, str] = {}
        """Of each reply in the pacer."""
        self._started: set[str] = set()
        self._generated: set[str] = set()
        self._unannounced_cuts: set[str] = set()
        self._truncations_ms: dict[str, int] = {}
        self._was_cut = asyncio.Event()
        self._silent = asyncio.Event()
        self._silent.set()

    def on_event(self, event: events.SessionEvent) -> None:
        match event:
            case events.AudioDelta(output, audio):
                self._item_ids[output.response_id] = output.item.id
                self._pacer.add(output.response_id, np.frombuffer(audio, np.int16))
                self._silent.clear()
            case events.ResponseDone(response) if response.id in self._item_ids:
                self._generated.add(response.id)
                if response.status == "cancelled":
                    self._cut(response.id)
            case events.PlaybackStopped():
                for reply_id in list(self._generated):
                    self._cut(reply_id)
            # The client asked for these two, and so has been told.
            case events.OutputCleared(reply_id):
                self._unannounced_cuts.discard(reply_id)
            case events.ItemTruncated(item_id):
                self._truncations_ms.pop(item_id, None)

    async def play(self, send: Callable[[Pcm], None]) -> None:
        while True:
            samples, reply_id = await self._pacer.next_frame()
            send(samples)
            if reply_id and reply_id not in self._started:
                self._started.add(reply_id)
                self._announce("started", reply_id)
            for finished in [r for r in self._generated if not self._pacer.holds(r)]:
                self._forget(finished)
                self._announce("stopped", finished)

    async def report_cuts(self) -> None:
        """Apart from `play`, because a command can wait for the engine."""
        while await self._was_cut.wait():
            self._was_cut.clear()
            while self._unannounced_cuts:
                self._announce("cleared", self._unannounced_cuts.pop())
            while self._truncations_ms:
                # The item may have been deleted, or was never in the conversation.
                with contextlib.suppress(Refused):
                    await self._runner.submit(TruncateItem(*self._truncations_ms.popitem()))

    async def wait_for_room(self) -> None:
        await self._pacer.wait_for_room()

    async def wait_for_silence(self) -> None:
        await self._silent.wait()

    def _cut(self, reply_id: str) -> None:
        item_id = self._item_ids[reply_id]
        self._truncations_ms[item_id] = self._forget(reply_id)
        self._unannounced_cuts.add(reply_id)
        self._was_cut.set()

    def _forget(self, reply_id: str) -> int:
        del self._item_ids[reply_id]
        self._started.discard(reply_id)
        self._generated.discard(reply_id)
        if not self._item_ids:
            self._silent.set()
        return self._pacer.forget(reply_id)

    def _announce(self, change: str, reply_id: str) -> None:
        for channel in channels_of(self._runner):
            channel.send({"type": f"output_audio_buffer.{change}", "response_id": reply_id})
