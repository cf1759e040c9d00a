"""The life of one telephone call: it rings, is answered or rejected, and ends in an outcome."""

import asyncio
import contextlib
import logging
import re
from collections.abc import Callable
from dataclasses import dataclass

from antiphon_server.runtime.admission.admission import Place
from antiphon_server.runtime.admission.errors import Unavailable
from antiphon_server.runtime.racing import race
from antiphon_server.runtime.service import Service
from antiphon_server.session.errors import Refused
from antiphon_server.session.events import SessionEnded
from antiphon_server.session.settings import SessionSettings
from antiphon_server.session.tools.servers import check_addresses
from antiphon_server.transports.common.errors import HttpRefused
from antiphon_server.transports.media.directory import CallDirectory
from antiphon_server.transports.phone.line import (
    TARGET_RINGS_S,
    HungUp,
    Invitation,
    Line,
    LineFailed,
    Outcome,
    Rejected,
    SipStatus,
    Transferred,
)
from antiphon_server.transports.phone.transport import PhoneTransport
from antiphon_server.transports.phone.webhook import IncomingCallWebhook
from antiphon_server.transports.realtime.session_object import initial_settings, merge_settings

log = logging.getLogger(__name__)

_NUMBER = re.compile(r"\+?[0-9]{1,20}")
_WEBHOOK_RETRY_S = 2
_CARRIER_DEADLINE_S = 3
# For a carrier that never says how its dialling went. Twilio rings some seconds over its time.
_MAX_AWAY_S = TARGET_RINGS_S + 15
_CALLER_HUNG_UP = SessionEnded("caller_left", "The caller hung up.")
_HUNG_UP = SessionEnded("closed", "The call was hung up.")


@dataclass(frozen=True, slots=True)
class CallAnswered:
    """A note for the session's record."""

    call_id: str
    caller: str
    called: str


class PhoneCall:
    """One call, on one line at a time.

    It has no line while it is away: its agent has transferred it, and the session is kept for the
    caller to come back to if nobody answers.
    """

    def __init__(
        self,
        service: Service,
        calls: CallDirectory,
        call_id: str,
        key_name: str,
        invitation: Invitation,
        on_end: Callable[["PhoneCall"], None],
    ) -> None:
        self.id = call_id
        self.key_name = key_name
        self.outcome: Outcome | None = None
        """None for as long as the line is up."""
        self.outcome_was_read = asyncio.Event()
        self._service = service
        self._calls = calls
        self._invitation = invitation
        self._on_end = on_end
        self._has_ended = False
        self._place: Place | None = None
        """Held while the call rings, so that it has a session if it is accepted."""
        self._deadline: asyncio.TimerHandle | None = None
        """Ends a call that rings, or is away."""
        self._transport: PhoneTransport | None = None
        self._has_session = asyncio.Event()
        self._is_answered = False
        self._has_outcome = asyncio.Event()

    @property
    def can_transfer(self) -> bool:
        return self._invitation.call_id is not None

    @property
    def is_away(self) -> bool:
        has_session = self._transport is not None and self._transport.runner.ending is None
        return has_session and self.outcome is not None

    @property
    def variables(self) -> dict[str, str]:
        """For an agent. A caller chooses their own id, so only a number reaches a prompt."""
        numbers = {"caller": self._invitation.caller, "called": self._invitation.called}
        known = {name: n if _NUMBER.fullmatch(n) else "unknown" for name, n in numbers.items()}
        return {**self._invitation.variables, **known}

    async def run(self, line: Line) -> None:
        """Carry the call on a line until that is to be hung up. Raises `Refused`, `LinkClosed`."""
        try:
            if self.is_away:
                self._take_back()
            elif name := self._invitation.agent:
                agent = self._service.agents.require(name, self.key_name, self.variables)
                self._open(initial_settings(self._service, agent=agent))
            else:
                self._start_ringing()
            work = (self._read(line), self._speak(line), self._announce())
            await race(*work, self._has_outcome.wait())
        except Refused as refusal:
            self._fail(refusal)
            raise
        finally:
            if not self.is_away:
                self._end(HungUp(), _CALLER_HUNG_UP)

    async def accept(self, settings: SessionSettings) -> None:
        """Returns once a sideband can join. Raises `Refused`."""
        self._require_ringing()
        # While the call still rings, so that the back end can mend its request.
        check_addresses(settings, self._service.tool_policy.listed_urls, "session")
        self._stop_waiting()
        try:
            transport = self._open(settings)
        except Refused as refusal:
            self._fail(refusal)
            raise
        if not await transport.has_started():
            raise Unavailable("call_failed", "The call ended before it was answered.")

    def reject(self, sip_status: int) -> None:
        """Raises `Refused`."""
        self._require_ringing()
        self._end(Rejected(sip_status))

    def refer(self, uri: str) -> None:
        """Transfer the call for good. Raises `Refused`."""
        if not self.can_transfer:
            message = "This call's socket was opened with no call id, so it cannot be transferred."
            raise HttpRefused(409, "transfer_unavailable", message)
        self.transfer(uri)
        self.let_go()

    def transfer(self, uri: str) -> None:
        """Give the caller to the carrier, and keep the session for them. Raises `Refused`."""
        outcome = Transferred(uri)
        if self._transport:
            self._transport.runner.note(outcome)
        self._settle(outcome)
        self._deadline = asyncio.get_running_loop().call_later(_MAX_AWAY_S, self._on_no_report)

    def let_go(self) -> None:
        """End a call that has been transferred, since its caller will not come back."""
        if self.outcome:
            self._end(self.outcome, SessionEnded("transferred", "The call was transferred."))

    def hang_up(self) -> None:
        self._end(Rejected(SipStatus.DECLINE) if self._place else HungUp())

    async def wait_for_carrier(self) -> None:
        if isinstance(self.outcome, Transferred):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_CARRIER_DEADLINE_S):
                    await self.outcome_was_read.wait()

    def _open(self, settings: SessionSettings) -> PhoneTransport:
        service, invitation = self._service, self._invitation
        side = {"format": invitation.format.model_dump()}
        settings = merge_settings(settings, {"audio": {"input": side, "output": side}})
        runner = service.open_session(settings, self.key_name)
        self._transport = PhoneTransport(runner, invitation, service.config.timeouts, self)
        self._has_session.set()
        self._calls.add(runner, self.id)
        runner.note(CallAnswered(self.id, invitation.caller, invitation.called))
        log.info("The call %s is answered by the session %s", self.id, runner.id)
        return self._transport

    def _take_back(self) -> None:
        log.info("Nobody took the call %s, so it is back with its agent", self.id)
        self._stop_waiting()
        self.outcome = None
        self._has_outcome.clear()
        self.outcome_was_read.clear()

    def _start_ringing(self) -> None:
        config = self._service.config
        if not config.webhook_url:
            raise Refused("no_agent", "The call names no agent, and there is no --webhook-url.")
        self._place = self._service.admission.admit(self.key_name)
        accept_s = config.timeouts.accept_s
        self._deadline = asyncio.get_running_loop().call_later(accept_s, self._on_no_answer)

    def _on_no_report(self) -> None:
        log.info("The carrier did not report the transfer of the call %s in time", self.id)
        self.let_go()

    def _on_no_answer(self) -> None:
        accept_s = self._service.config.timeouts.accept_s
        log.warning("Nobody accepted or rejected the call %s in %g s", self.id, accept_s)
        self._end(Rejected(SipStatus.TEMPORARILY_UNAVAILABLE))

    def _require_ringing(self) -> None:
        if self._place is None:
            raise HttpRefused(409, "call_not_ringing", "The call has already been answered.")

    def _stop_waiting(self) -> None:
        """The call no longer rings, nor is it away."""
        if self._deadline:
            self._deadline.cancel()
        if self._place:
            self._service.admission.release(self._place)
            self._place = None

    def _settle(self, outcome: Outcome) -> None:
        self._stop_waiting()
        self.outcome = self.outcome or outcome
        self._has_outcome.set()

    def _fail(self, refusal: Refused) -> None:
        outcome = HungUp() if self._is_answered else _outcome_of(refusal)
        self._end(outcome, SessionEnded("failure", refusal.message))

    def _end(self, outcome: Outcome, ending: SessionEnded = _HUNG_UP) -> None:
        if not self._has_ended:
            self._has_ended = True
            self._settle(outcome)
            if self._transport:
                self._transport.runner.end(ending)
                self._transport = None  # The call is kept for its outcome, and needs no session.
            self._on_end(self)

    async def _read(self, line: Line) -> None:
        """What comes while the call rings is dropped, and so is a faulty message."""
        level = logging.WARNING
        while True:
            try:
                received = await line.receive()
            except LineFailed:
                raise
            except Refused as fault:
                log.log(level, "The call %s had a faulty message: %s", self.id, fault.message)
                level = logging.DEBUG
            else:
                if self._transport:
                    await self._transport.take(received)

    async def _speak(self, line: Line) -> None:
        await self._has_session.wait()
        if (transport := self._transport) and await transport.has_started():
            await line.answer()
            self._is_answered = True
            await transport.speak(line)
        elif not self._is_answered:
            self._end(Rejected(SipStatus.SERVICE_UNAVAILABLE))

    async def _announce(self) -> None:
        """Lasts as long as the line, since a receiver may accept the call before it answers."""
        config = self._service.config
        if self._place and config.webhook_url and config.webhook_secret:
            url, secret = config.webhook_url, config.webhook_secret
            webhook = IncomingCallWebhook(url, secret, self.id, self._invitation)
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
