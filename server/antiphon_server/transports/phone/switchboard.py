"""The telephone calls of this process, from their first message until their outcome is read."""

import asyncio
import logging

from antiphon_server.runtime.admission.errors import Unavailable
from antiphon_server.runtime.service import Service
from antiphon_server.session.errors import Refused
from antiphon_server.setup.sizing import PHONE_CALL_WEIGHT
from antiphon_server.transports.common.link import CLOSE_POLICY, CLOSE_TRY_LATER, CloseFrame
from antiphon_server.transports.media.directory import CallDirectory
from antiphon_server.transports.phone.call import PhoneCall
from antiphon_server.transports.phone.line import HungUp, Invitation, Line, Outcome, Rejected

log = logging.getLogger(__name__)

_INVITATION_DEADLINE_S = 10
_OUTCOME_KEPT_S = 30


class Switchboard:
    def __init__(self, service: Service, directory: CallDirectory) -> None:
        self._service = service
        self._directory = directory
        self._calls: dict[str, PhoneCall] = {}

    def offer_id(self, key_name: str) -> str:
        """An id for a call that is about to come. Raises `Refused` if there is no room for it.

        A carrier learns nothing from the socket, so it gets the id first, to ask for the outcome.
        """
        self._service.admission.check(key_name)
        self._service.admission.check_cpu_for_call()
        return self._directory.new_id()

    async def serve(self, line: Line, key_name: str) -> CloseFrame:
        """Carry one call, and return how to close its socket. Raises `LinkClosed`."""
        try:
            call = self._call_for(await _read_invitation(line), key_name)
            with self._service.admission.carrying_call(PHONE_CALL_WEIGHT):
                await call.run(line)
        except Unavailable as refusal:
            return CloseFrame(CLOSE_TRY_LATER, refusal.message)
        except Refused as refusal:
            # A carrier shows nobody why a socket was closed.
            log.warning("A telephone call failed: %s", refusal.message)
            return CloseFrame(CLOSE_POLICY, refusal.message)
        return CloseFrame()

    def find(self, call_id: str, key_name: str) -> PhoneCall | None:
        """A call that rings or is under way."""
        call = self._get(call_id, key_name)
        return call if call and call.outcome is None else None

    def read_outcome(self, call_id: str, key_name: str) -> Outcome | None:
        if (call := self._get(call_id, key_name)) is None:
            return None
        call.outcome_was_read.set()
        return call.outcome or HungUp()

    def note_dialled(self, call_id: str, key_name: str, *, is_unanswered: bool) -> bool:
        """Take a carrier's report of a transfer. True if it is to bring the caller back."""
        call = self._get(call_id, key_name)
        if call and not is_unanswered:
            call.let_go()
        return call is not None and call.is_away

    def _get(self, call_id: str, key_name: str) -> PhoneCall | None:
        """To any key but its own, a call does not exist."""
        call = self._calls.get(call_id)
        return call if call and call.key_name == key_name else None

    def _call_for(self, invitation: Invitation, key_name: str) -> PhoneCall:
        """The call that a line brings back, or else a new one. Raises `Refused`."""
        call_id = invitation.call_id or self._directory.new_id()
        if (call := self._get(call_id, key_name)) and call.is_away:
            return call
        self._service.admission.check_cpu_for_call()
        if call_id in self._calls or not self._directory.could_issue(call_id):
            message = "The call's id is in use, or was not issued by the process that it reached."
            raise Refused("invalid_call_id", message)
        call = self._calls[call_id] = PhoneCall(
            self._service, self._directory, call_id, key_name, invitation, self._retire
        )
        return call

    def _retire(self, call: PhoneCall) -> None:
        outcome = call.outcome or HungUp()
        if isinstance(outcome, Rejected):
            log.info("The call %s was rejected with SIP status %d", call.id, outcome.sip_status)
        self._service.metrics.phone_calls.labels(outcome.name).inc()
        asyncio.get_running_loop().call_later(_OUTCOME_KEPT_S, self._calls.pop, call.id)


async def _read_invitation(line: Line) -> Invitation:
    try:
        async with asyncio.timeout(_INVITATION_DEADLINE_S):
            return await line.read_invitation()
    except TimeoutError:
        message = f"The call's first message must come within {_INVITATION_DEADLINE_S} s."
        raise Refused("config_timeout", message) from None
