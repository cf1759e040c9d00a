"""The life of one call, from its offer until its port is closed. Importing this loads aiortc."""

import asyncio
import logging
from functools import partial

from antiphon_engine.audio.pcm import Resampler
from antiphon_server.runtime.admission.errors import Unavailable
from antiphon_server.runtime.service import Service
from antiphon_server.session.commands import AppendAudio, AttachPlayer, Greet
from antiphon_server.session.errors import Refused
from antiphon_server.session.events import SessionEnded, SessionEvent
from antiphon_server.session.settings import SessionSettings
from antiphon_server.setup.sizing import WEBRTC_CALL_WEIGHT
from antiphon_server.transports.media.directory import CallDirectory
from antiphon_server.transports.media.player import LAST_SOUND_S, RealtimePlayer
from antiphon_server.transports.webrtc.channel import EventChannel
from antiphon_server.transports.webrtc.media_port import open_media_ports
from antiphon_server.transports.webrtc.microphone import Microphone, Overrun
from antiphon_server.transports.webrtc.opus import CLOCK_HZ
from antiphon_server.transports.webrtc.peer import Peer
from antiphon_server.transports.webrtc.port_pool import PortPool

log = logging.getLogger(__name__)


class Call:
    def __init__(
        self,
        service: Service,
        calls: CallDirectory,
        settings: SessionSettings,
        key_name: str,
        offer: str,
        reached_at: str,
        *,
        ports: PortPool,
        extensions: bool,
    ) -> None:
        """Opens a session. Raises `Refused`, and so may `answer`."""
        service.admission.check_cpu_for_call()
        self._runner = service.open_session(settings, key_name)
        self._runner.attach(self)
        self.id = calls.add(self._runner)
        self.answer: asyncio.Future[str] = asyncio.Future()
        self._service = service
        self._offer = offer
        self._open_ports = partial(open_media_ports, service.config, ports, reached_at)
        self._extensions = extensions
        # The same both ways, and no update can change it.
        self._rate_hz = settings.audio.input.format.rate_hz
        self._microphone = Microphone()
        self._player = RealtimePlayer(self._rate_hz)
        self._ended: asyncio.Future[SessionEnded] = asyncio.Future()

    @property
    def quiet_since_s(self) -> float:
        return self._microphone.last_packet_at_s

    async def run(self) -> None:
        await self._runner.submit(AttachPlayer())
        left = SessionEnded("caller_left", "The WebRTC connection closed.")
        peer = Peer(self._microphone, self._rate_hz, lambda: self._runner.end(left))
        try:
            with self._service.admission.carrying_call(WEBRTC_CALL_WEIGHT):
                answer = await peer.answer(self._offer, self._open_ports)
                await self._converse(peer, answer)
        except Refused as refusal:
            self._refuse(self._service.admission.counted(refusal))
            self._runner.end(SessionEnded("closed", refusal.message))
        finally:
            await peer.aclose()

    def on_event(self, event: SessionEvent) -> None:
        self._player.on_event(event)
        if isinstance(event, SessionEnded):
            self._ended.set_result(event)
            self._refuse(Unavailable("call_failed", f"The call could not begin. {event.reason}"))

    async def wait_for_room(self, *, for_reply: bool) -> None:
        if for_reply:
            await self._player.wait_for_room()

    def _refuse(self, refusal: Refused) -> None:
        if not self.answer.done():
            self.answer.set_exception(refusal)

    async def _converse(self, peer: Peer, answer: str) -> None:
        if self.answer.done() or self._runner.ending:
            raise Unavailable("call_failed", "The call ended before it was answered.")
        self.answer.set_result(answer)
        link = peer.data_link
        released = None
        if link:
            channel = EventChannel(self._service, self._runner, extensions=self._extensions)
            released = channel.connect(link)
        async with asyncio.TaskGroup() as tasks:
            work = (self._play(peer), self._listen())
            running = [tasks.create_task(job) for job in work]
            ending = await asyncio.shield(self._ended)
            if ending.cause == "shutdown" and peer.connected.is_set():
                await asyncio.sleep(LAST_SOUND_S)
            for task in running:
                task.cancel()
        log.info(
            "The call brought %.1f s of audio, and %.1f s more was lost and concealed",
            self._microphone.decoded_samples / CLOCK_HZ,
            self._microphone.concealed_samples / CLOCK_HZ,
        )
        if link and released:
            if link.is_open:
                await released
                await link.aclose()
            else:
                released.cancel()

    async def _play(self, peer: Peer) -> None:
        deadline_s = self._service.config.timeouts.connect_s
        try:
            async with asyncio.timeout(deadline_s):
                await peer.connected.wait()
        except TimeoutError:
            log.warning(
                "The caller did not connect in %g s. Check that it can send UDP to this server, "
                "and see --webrtc-address and --webrtc-ports.",
                deadline_s,
            )
            self._runner.end(SessionEnded("caller_left", "The WebRTC connection was never made."))
            return
        await self._runner.submit(Greet())
        while True:
            samples, played = await self._player.next_frame()
            peer.send(samples)
            if played:
                self._runner.report(played)

    async def _listen(self) -> None:
        microphone, resampler = self._microphone, Resampler(CLOCK_HZ, self._rate_hz)
        try:
            while True:
                audio = AppendAudio(resampler.push(await microphone.read()).tobytes())
                await self._runner.submit(audio, more_follows=microphone.has_waiting)
        except Overrun:
            self._runner.end(SessionEnded("failure", "The server fell too far behind the caller."))
