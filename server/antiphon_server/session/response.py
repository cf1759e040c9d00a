"""One response as the client sees it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, TypeAlias

from antiphon_engine.contract.engine import Failed, Usage
from antiphon_server.session.items import CallItem, OutputItem
from antiphon_server.session.settings import SessionSettings

ResponseStatus: TypeAlias = Literal["in_progress", "completed", "incomplete", "cancelled", "failed"]
CancelReason: TypeAlias = Literal["turn_detected", "client_cancelled"]


@dataclass(frozen=True, slots=True)
class ResponseOptions:
    """What one `response.create` asks for."""

    settings: SessionSettings
    """The session's settings, with this response's overrides."""
    out_of_band: bool = False
    metadata: Mapping[str, str] | None = None
    needs_response: bool = False
    """If the model chooses silence, the caller gets an empty response and not `ModelListened`."""
    recite: str = ""
    """Text to say as it stands, in place of an answer."""


@dataclass(frozen=True, slots=True)
class Response:
    """A response as it stood when it was created, or when it was done."""

    id: str
    options: ResponseOptions
    conversation_id: str | None
    status: ResponseStatus = "in_progress"
    output: tuple[OutputItem, ...] = ()
    usage: Usage | None = None
    cancel_reason: CancelReason | None = None
    failure: Failed | None = None

    @property
    def completed_calls(self) -> list[CallItem]:
        calls = (item for item in self.output if isinstance(item, CallItem))
        return [call for call in calls if call.status == "completed"]
