"""The life of one telephone call: it rings, is answered or rejected, and ends in an outcome."""

import asyncio
import contextlib
import logging
import re
from dataclasses import dataclass

from antiphon_server.runtime.admission.admission import Place
from antiphon_server.runtime.admission.errors import Unavailable
from antiphon_server.runtime.racing import race
from antiphon_server.runtime.service import Service
from antiphon_server.session.errors import Refused
from antiphon_server.session.events import SessionEnded
from antiphon_server.session.settings import SessionSettings
from antiphon_server.transports.common.errors import HttpRefused
from antiphon_server.transports.media.directory import CallDirectory
from antiphon_server.transports.phone.line import (
    HungUp,
    Invitation,
    Line,
    Outcome,
    Rejected,
    SipStatus,
    Transferred,
)
from antiphon_server.transports.phone.transport import CALLER_HUNG_UP, PhoneTransport
from antiphon_server.transports.phone.webhook import IncomingCallWebhook
from antiphon_server.transports.realtime.session_object import initial_settings, merge_settings

log = logging.getLogger(__name__)

_NUMBER = re.compile(r"\+?[0-9]{1,20}")
_WEBHOOK_RETRY_S = 2
_CARRIER_DEADLINE_S = 3


@dataclass(frozen=True, slots=True)
class CallAnswered:
    """A note for the session's record."""

    call_id: str
    caller: str
    called: str


class PhoneCall:
    def __init__(
        self,
        service: Service,
        calls: CallDirectory,
        call_id: str,
        key_name: str,
        line: Line,
        invitation: Invitation,
    ) -> None:
        self.id = call_id
        self.key_name = key_name
        self.outcome: Outcome | None = None
        """None for as long as the call goes on."""
        self.outcome_was_read = asyncio.Event()
        self._service = service
        self._calls = calls
        self._line = line
        self._invitation = invitation
        self._place: Place | None = None
        """Held while the call rings, so that it has a session if it is accepted."""
        self._transport: PhoneTransport | None = None
        self._stopped_ringing = asyncio.Event()

    @property
    def can_transfer(self) -> bool:
        return self._invitation.call_id is not None

    @property
    def variables(self) -> dict[str, str]:
        """For an agent. A caller chooses their own id, so only a number reaches a prompt."""
        numbers = {"caller": self._invitation.caller, "called": self._invitation.called}
        known = {name: n if _NUMBER.fullmatch(n) else "unknown" for name, n in numbers.items()}
        return {**self._invitation.variables, **known}

    async def run(self) -> None:
        """Returns when the line is to be hung up. Raises `Refused` and `LinkClosed`."""
        try:
            if self._invitation.agent:
                self._open_for_agent(self._invitation.agent)
                await race(self._read(), self._wait_for_end())
            else:
                webhook = self._start_ringing()
                await race(self._read(), self._wait_for_end(), self._announce(webhook))
        except Refused as refusal:
            self._end(_outcome_of(refusal), SessionEnded("failure", refusal.message))
            raise
        finally:
            self._end(HungUp(), CALLER_HUNG_UP)

    async def accept(self, settings: SessionSettings) -> None:
        """Returns once a sideband can join. Raises `Refused`."""
        self._require_ringing()
        self._stop_ringing()
        try:
            transport = self._open(settings)
        except Refused as refusal:
            self._end(_outcome_of(refusal))
            raise
        if not await asyncio.shield(transport.answered):
            raise Unavailable("call_failed", "The call ended before it was answered.")

    def reject(self, sip_status: int) -> None:
        """Raises `Refused`."""
        self._require_ringing()
        self._end(Rejected(sip_status))

    def transfer(self, uri: str) -> None:
        """Raises `Refused`."""
        if not self.can_transfer:
            message = "This call's socket was opened with no call id, so it cannot be transferred."
            raise HttpRefused(409, "transfer_unavailable", message)
        outcome = Transferred(uri)
        if self._transport:
            self._transport.runner.note(outcome)
        self._end(outcome, SessionEnded("transferred", "The call was transferred."))

    def hang_up(self) -> None:
        outcome = Rejected(SipStatus.DECLINE) if self._place else HungUp()
        self._end(outcome, SessionEnded("closed", "The call was hung up."))

    async def wait_for_carrier(self) -> None:
        if isinstance(self.outcome, Transferred):
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self.outcome_was_read.wait(), _CARRIER_DEADLINE_S)

    def _open_for_agent(self, name: str) -> None:
        agent = self._service.agents.require(name, self.key_name, self.variables)
        self._open(initial_settings(self._service, agent=agent))
        self._stopped_ringing.set()

    def _open(self, settings: SessionSettings) -> PhoneTransport:
        service, audio_format = self._service, self._invitation.format
        side = {"format": audio_format.model_dump()}
        settings = merge_settings(settings, {"audio": {"input": side, "output": side}})
        runner = service.open_session(settings, self.key_name)
        timeouts = service.config.timeouts
        self._transport = PhoneTransport(runner, self._line, audio_format, timeouts, self)
        self._calls.add(runner, self.id)
        runner.note(CallAnswered(self.id, self._invitation.caller, self._invitation.called))
        log.info("The call %s is answered by the session %s", self.id, runner.id)
        return self._transport

    def _start_ringing(self) -> IncomingCallWebhook:
        config = self._service.config
        if not (config.webhook_url and config.webhook_secret):
            raise Refused("no_agent", "The call names no agent, and there is no --webhook-url.")
        self._place = self._service.admission.admit(self.key_name)
        url, secret = config.webhook_url, config.webhook_secret
        return IncomingCallWebhook(url, secret, self.id, self._invitation)

    def _require_ringing(self) -> None:
        if self._place is None:
            raise HttpRefused(409, "call_not_ringing", "The call has already been answered.")

    def _stop_ringing(self) -> None:
        if self._place:
            self._service.admission.release(self._place)
            self._place = None
        self._stopped_ringing.set()

    def _end(self, outcome: Outcome, ending: SessionEnded = CALLER_HUNG_UP) -> None:
        self.outcome = self.outcome or outcome
        self._stop_ringing()
        if self._transport:
            self._transport.runner.end(ending)

    async def _read(self) -> None:
        """What comes while the call rings is dropped."""
        while True:
            received = await self._line.receive()
            if self._transport:
                await self._transport.take(received)

    async def _wait_for_end(self) -> None:
        accept_s = self._service.config.timeouts.accept_s
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._stopped_ringing.wait(), accept_s)
        if self._place:
            log.warning("Nobody accepted or rejected the call %s in %g s", self.id, accept_s)
            self._end(Rejected(SipStatus.TEMPORARILY_UNAVAILABLE))
        if self._transport:
            await self._transport.finished.wait()
            if not await asyncio.shield(self._transport.answered):
                self._end(Rejected(SipStatus.SERVICE_UNAVAILABLE))

    async def _announce(self, webhook: IncomingCallWebhook) -> None:
        """Lasts as long as the call, since a receiver may accept it before it answers."""
        while self._place:
            try:
                await webhook.send()
                break
            except OSError as error:
                log.warning("The webhook for the call %s failed: %s", self.id, error)
                await asyncio.sleep(_WEBHOOK_RETRY_S)
        await asyncio.Future()


def _outcome_of(refusal: Refused) -> Rejected:
    if isinstance(refusal, Unavailable):
        return Rejected(SipStatus.BUSY_HERE)
    is_unknown = refusal.code == "model_not_found"
    return Rejected(SipStatus.NOT_FOUND if is_unknown else SipStatus.SERVICE_UNAVAILABLE)
