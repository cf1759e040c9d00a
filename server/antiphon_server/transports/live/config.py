"""Live's `session` object, and the settings that it stands for."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, field_validator

from antiphon_engine.contract.engine import EngineInfo
from antiphon_engine.contract.ids import new_id
from antiphon_server.session.errors import Refused
from antiphon_server.session.ignored import in_effect, naming, unknown_fields
from antiphon_server.session.items import ContentKind, ContentPart, MessageItem
from antiphon_server.session.limits import MAX_HISTORY_ITEMS, MAX_TEXT_CHARS, MAX_TOOLS
from antiphon_server.session.settings import (
    Audio,
    AudioFormat,
    AudioInput,
    AudioOutput,
    Frozen,
    FunctionTool,
    MaxOutputTokens,
    Name,
    NamedFunction,
    Reasoning,
    SemanticVad,
    SessionSettings,
    Text,
)
from antiphon_server.transports.common.parsing import Json, validate
from antiphon_server.transports.live.agent_settings import for_agent

DELEGATE = FunctionTool(
    name="delegate",
    description=(
        "Hand the user's request to the application, which can look things up and act. "
        "Use it for whatever you cannot answer or do yourself."
    ),
)
"""How a language model asks for client delegation."""

# The field is required, and a session here has no longest life.
_NEVER_S = 2**31 - 1


def _only(*kinds: str) -> BeforeValidator:
    def check(value: object) -> object:
        if isinstance(value, dict) and (kind := value.get("type", kinds[0])) not in kinds:
            raise ValueError(f"the type {kind!r} is not supported; use {' or '.join(kinds)}")
        return value

    return BeforeValidator(check)


class _TextPart(Frozen):
    text: Text


class Message(Frozen):
    role: Literal["developer", "system", "user", "assistant"]
    content: list[Annotated[_TextPart, _only("input_text", "output_text", "text")]] = Field(
        max_length=16
    )

    @field_validator("content", mode="before")
    @classmethod
    def _bare_text(cls, content: object) -> object:
        return [{"text": content}] if isinstance(content, str) else content

    def to_item(self) -> MessageItem:
        kind: ContentKind = "output_text" if self.role == "assistant" else "input_text"
        parts = [ContentPart(kind, part.text) for part in self.content]
        return MessageItem(
            new_id("item"), "system" if self.role == "developer" else self.role, parts
        )


class Backend(Frozen):
    """The settings of Responses delegation.

    At OpenAI a second model runs the tools. Here the session's one model does.
    """

    model: Name = "antiphon"
    instructions: Text | None = None
    tools: list[Annotated[FunctionTool, _only("function")]] = Field(
        default=[], max_length=MAX_TOOLS
    )
    tool_choice: Annotated[
        NamedFunction | Literal["auto", "none", "required"], _only("function")
    ] = "auto"
    parallel_tool_calls: bool | None = None
    max_output_tokens: MaxOutputTokens | None = None
    reasoning: Reasoning | None = None


class _Delegation(Frozen):
    type: Literal["client", "responses"]
    responses: Backend = Backend()


class _Audio(Frozen):
    format: AudioFormat = AudioFormat()
    output: AudioOutput | None = None


class LiveConfig(Frozen):
    model: Name = ""
    instructions: Text | None = None
    audio: _Audio = _Audio()
    delegation: Annotated[_Delegation | None, _only("client", "responses")] = None
    input: list[Annotated[Message, _only("message")]] = Field(
        default=[], max_length=MAX_HISTORY_ITEMS
    )
    speech_eagerness: Literal["low", "medium", "high"] = "medium"
    store: object = None
    triggers: object = None
    client: object = None
    ignored: dict[str, str] = Field(default={}, exclude=True)

    @field_validator("store", "triggers", "client")
    @classmethod
    def _refuse(cls, value: object) -> None:
        if value:
            raise ValueError("it is not supported")

    @classmethod
    def parse(cls, session: object) -> Self:
        config = validate(cls, _without_nulls(session), "session")
        return config.model_copy(update={"ignored": unknown_fields(session, config)})

    @property
    def backend(self) -> Backend | None:
        """The backend's settings, under Responses delegation."""
        delegation = self.delegation
        return delegation.responses if delegation and delegation.type == "responses" else None

    def updated(self, session: object) -> Self:
        """The configuration after an update.

        Only the backend can change, and what the update leaves out stays.
        """
        update = self.parse(session)
        if fixed := sorted(update.model_fields_set - {"delegation", "triggers", "ignored"}):
            param = f"session.{fixed[0]}"
            raise Refused("immutable_parameter", f"'{param}' is fixed at the start.", param)
        old, new = self.backend, update.backend
        if update.delegation and (old is None) != (new is None):
            param = "session.delegation.type"
            raise Refused("immutable_parameter", f"'{param}' is fixed at the start.", param)
        if old is None or new is None:
            return self
        merged = old.model_copy(update={name: getattr(new, name) for name in new.model_fields_set})
        delegation = _Delegation(type="responses", responses=merged)
        return self.model_copy(update={"delegation": delegation, "ignored": update.ignored})

    def to_settings(
        self, defaults: SessionSettings, engine: EngineInfo, added_instructions: str = ""
    ) -> SessionSettings:
        backend = self.backend or Backend()
        own = "" if defaults.agent else defaults.instructions
        prompts = (self.instructions or own, backend.instructions)
        instructions = "\n\n".join(filter(None, (*prompts, added_instructions)))
        if len(instructions) > MAX_TEXT_CHARS:
            message = f"A session's instructions hold at most {MAX_TEXT_CHARS} characters in all."
            raise Refused("instructions_too_long", message)
        if backend.tools and engine.tools == "refused":
            message = f"The {engine.name} engine cannot call tools."
            raise Refused("unsupported_parameter", message, "session.delegation.responses.tools")
        delegates_to_client = self.delegation and not self.backend and engine.tools == "called"
        detection = SemanticVad(type="semantic_vad", eagerness=self.speech_eagerness)
        heard = AudioInput(
            format=self.audio.format, turn_detection=None if engine.takes_own_turns else detection
        )
        # Linear PCM, which is encoded only as it is played.
        linear = AudioFormat.model_validate({"rate": self.audio.format.rate_hz})
        said = defaults.audio.output.model_copy(update={"format": linear})
        if self.audio.output and "voice" in self.audio.output.model_fields_set:
            said = said.model_copy(update={"voice": self.audio.output.voice})
        settings = SessionSettings(
            model=self.model or defaults.model,
            instructions=instructions,
            audio=Audio(input=heard, output=said),
            tools=[DELEGATE] if delegates_to_client else [*backend.tools],
            tool_choice=backend.tool_choice,
            parallel_tool_calls=backend.parallel_tool_calls,
            max_output_tokens=backend.max_output_tokens or "inf",
            reasoning=backend.reasoning,
            ref_audio=defaults.ref_audio,
            record=defaults.record,
        )
        if defaults.agent:
            settings = for_agent(defaults, settings, answers_calls=self.backend is not None)
        return in_effect(naming(settings, self.ignored), engine)

    def render(self, session_id: str, settings: SessionSettings) -> Json:
        delegation: Json = {"type": "client"}
        if self.backend:
            responses = self.backend.model_dump(exclude_none=True, exclude=set(settings.ignored))
            delegation = {"type": "responses", "responses": responses}
        audio_format = {"type": self.audio.format.type, "rate": self.audio.format.rate_hz}
        return {
            "id": session_id,
            "status": "active",
            "expires_at": _NEVER_S,
            "model": settings.model,
            "instructions": None if settings.agent else self.instructions,
            "audio": {"format": audio_format, "output": {"voice": settings.audio.output.voice}},
            "delegation": delegation,
            "speech_eagerness": self.speech_eagerness,
            "store": False,
        }


def _without_nulls(value: object, levels: int = 3) -> object:
    """The object without its null fields.

    A null field is an absent one. Deeper down, as in a tool's schema, null is a value.
    """
    if not (isinstance(value, dict) and levels):
        return value
    return {key: _without_nulls(v, levels - 1) for key, v in value.items() if v is not None}
