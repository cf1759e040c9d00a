"""What an engine is. One contract serves a cascade and a natively duplex model.

Engines listen at `LISTEN_RATE_HZ`. They report failure with a `Failed` event and do not raise.
"""

from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, TypeAlias

from antiphon_engine.audio.pcm import Pcm
from antiphon_engine.contract.details import NO_DETAILS, TranscriptDetails
from antiphon_engine.contract.priority import LIVE, Priority
from antiphon_engine.contract.turn_audio import TurnAudio


@dataclass(frozen=True, slots=True)
class VoiceInfo:
    name: str
    locale: str
    """Such as `en-GB`."""
    alias: str | None = None
    """One of OpenAI's names. It picks this voice for replies in this voice's language."""


Control: TypeAlias = Literal["hints", "temperature", "reasoning", "voice", "speed", "reply_length"]
"""Something that a session may set. Hints are a turn's language, prompt, keywords and sampling."""


@dataclass(frozen=True, slots=True)
class ModelInfo:
    name: str
    role: Literal["listening", "language", "voice", "duplex"]
    max_model_len: int | None = None
    """Given only where the running engine enforces it."""
    voices: tuple[VoiceInfo, ...] = ()
    """Those that a session may name, with the default first. Empty where they are not known."""
    ignores: frozenset[Control] = frozenset()
    """What a model in its role could act on, and this one cannot."""
    provider: str | None = None
    """For a model behind another server's API, the name of that API in traces."""


@dataclass(frozen=True, slots=True)
class EngineInfo:
    name: str
    models: tuple[ModelInfo, ...]
    """The listening or duplex model comes first."""
    output_rate_hz: int
    max_sessions: int
    max_streams: int | None = None
    """How many of them may be transcription sessions, whose callers need never stop speaking."""
    tools: Literal["called", "ignored", "refused"] = "ignored"
    takes_images: bool = False
    simulated: bool = False
    kv_capacity_tokens: int | None = None
    gives_drafts: bool = True
    """It answers a `Pause` with a `Draft`. Otherwise nobody may wait for one."""
    reads_windows: bool = False
    """The model always encodes a 30 s window, so a file's turns should be nearly as long."""
    can_drop_turns: bool = True
    """A turn that is dropped leaves no trace in the model, so speech may be heard on trial."""
    reads_text: bool = True
    """Its replies take account of messages that were typed."""
    takes_own_turns: bool = False
    """It finds the end of the caller's turn by itself, and may speak without being asked."""


@dataclass(frozen=True, slots=True)
class EngineStats:
    rollovers: int = 0
    blank_restarts: int = 0
    engine_restarts: int = 0
    end_tokens: int = 0
    open_requests: int = 0
    lag_s: float = 0.0
    """The most audio that any open turn has waiting for the model."""
    strained: bool = False
    """The model is so busy that another session would make every turn late."""


@dataclass(frozen=True, slots=True)
class SessionSetup:
    """What a model with a context of its own must know before it is asked for anything."""

    wants_replies: bool = True
    """False in a transcription session."""
    instructions: str = ""
    ref_audio: str | None = None
    """A `data:` URI of the voice to imitate."""
    still_image: str | None = None
    """The conversation's latest image, as bare base64."""


@dataclass(slots=True)
class RecogniserContext:
    """What a recogniser carries from each of a session's turns to the next."""

    language: str | None = None
    recent_text: str = ""


@dataclass(frozen=True, slots=True)
class Turn:
    turn_id: str
    language: str | None = None
    prompt: str | None = None
    from_file: bool = False
    """The audio is a recording, so accuracy comes before speed."""
    wants_words: bool = False
    keywords: tuple[str, ...] = ()
    """Terms to expect, with the most wanted first."""
    temperature: float = 0.0
    """Above 0, a recogniser that can will sample its words."""
    expects_backchannel: bool = False
    """It began over a reply, so if it is short it is probably a hum or an assent."""
    memory: RecogniserContext = field(default_factory=RecogniserContext, compare=False)
    """The engine's own. A session neither gives one nor reads it."""


@dataclass(frozen=True, slots=True)
class Message:
    role: Literal["system", "user", "assistant"]
    text: str
    typed: bool = field(default=False, compare=False)
    """Sent by the client as text, so a model that only listens has not heard it."""


@dataclass(frozen=True, slots=True)
class FunctionCall:
    call_id: str
    name: str
    arguments: str
    attachment: str = ""
    """What the model's server attached to the call and wants back, such as a signature."""


@dataclass(frozen=True, slots=True)
class FunctionResult:
    call_id: str
    output: str


HistoryEntry: TypeAlias = Message | FunctionCall | FunctionResult


@dataclass(frozen=True, slots=True)
class Tool:
    name: str
    description: str
    parameters: Mapping[str, Any]


@dataclass(frozen=True, slots=True)
class NamedTool:
    name: str


ToolChoice: TypeAlias = Literal["auto", "none", "required"] | NamedTool


@dataclass(frozen=True, slots=True)
class ReplyRequest:
    """Everything that decides a reply, so equal requests may share the work."""

    instructions: str = ""
    history: tuple[HistoryEntry, ...] = ()
    spoken: bool = True
    voice: str = "alloy"
    speed: float = 1.0
    max_output_tokens: int | None = None
    truncate_history: bool = True
    tools: tuple[Tool, ...] = ()
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool | None = None
    out_of_band: bool = False
    recite: str = ""
    """Text to say as it stands, with no language model. A duplex model is never given any."""
    reasoning_effort: str | None = None
    pronunciations: tuple[tuple[str, str], ...] = ()
    """Written words and how each is said. They go before the engine's own."""
    temperature: float | None = None


@dataclass(frozen=True, slots=True)
class Usage:
    input_tokens: int = 0
    output_tokens: int = 0


@dataclass(frozen=True, slots=True)
class Transcript:
    """More of a turn's text. A turn's transcript is its pieces joined, and is never revised."""

    turn_id: str
    text: str
    final: bool = False
    details: TranscriptDetails = NO_DETAILS
    """Of the whole turn, on its final. Times count from the start of the turn's audio."""


@dataclass(frozen=True, slots=True)
class Draft:
    """The turn's whole transcript, if the turn were to end at a `Pause`."""

    turn_id: str
    text: str
    at_samples: int
    """How much of the turn's audio came before that pause."""


@dataclass(frozen=True, slots=True)
class ReplyStarted:
    """Opens a reply. The id is the one given to `respond`, or new if the model chose to speak."""

    reply_id: str


@dataclass(frozen=True, slots=True)
class ReplyText:
    """In a spoken reply, the audio from here to the next `ReplyText` says these words."""

    reply_id: str
    text: str
    spoken_ends: tuple[int, ...] | None = None
    """For each character of `text`, how many spoken characters have been said by its end.

    "$5" is said as "five dollars", and so ends at 12. None where the text is said as written.
    """


@dataclass(frozen=True, slots=True)
class ReplyAudio:
    reply_id: str
    samples: Pcm


@dataclass(frozen=True, slots=True)
class ToolCall:
    """More of a call's arguments. Calls follow the reply's words and never interleave."""

    reply_id: str
    call_id: str
    name: str
    arguments: str
    attachment: str = ""


@dataclass(frozen=True, slots=True)
class ReplyEnded:
    reply_id: str
    usage: Usage = Usage()
    hit_limit: bool = False
    """Stopped by `max_output_tokens` or by the end of the context."""


@dataclass(frozen=True, slots=True)
class ReplyDeclined:
    """The model answered a `respond` by staying silent."""

    reply_id: str


@dataclass(frozen=True, slots=True)
class Failed:
    """Ends the turn or the reply that it names. With neither, it is news about the session."""

    code: str
    message: str
    turn_id: str | None = None
    reply_id: str | None = None
    fatal: bool = False
    """The engine session is over, so the caller's session must end."""


EngineEvent: TypeAlias = (
    Transcript
    | Draft
    | ReplyStarted
    | ReplyText
    | ReplyAudio
    | ToolCall
    | ReplyEnded
    | ReplyDeclined
    | Failed
)

Emit: TypeAlias = Callable[[EngineEvent], Awaitable[None]]
"""Takes the event at once, then waits while the caller is behind with its reading."""


class EngineSession(Protocol):
    def configure(self, setup: SessionSetup) -> None:
        """Take the session's setup, before anything else and whenever it changes."""

    async def listen(self, turn: Turn, audio: TurnAudio) -> None:
        """Take in one turn, and emit a final `Transcript` or a `Failed` for it.

        The end of `audio` commits the turn, and cancelling this call clears it. Calls start in
        the order of their turns, and one may start while earlier turns are still finishing.
        """

    async def respond(self, reply_id: str, request: ReplyRequest) -> None:
        """Reply. Returns after `ReplyEnded`, `ReplyDeclined`, `Failed` or a `cancel`."""

    def speculate(self, request: ReplyRequest | None) -> None:
        """Hint that `respond` may soon get this request; None withdraws it. Emits nothing."""

    def cancel(self, reply_id: str) -> Usage:
        """Stop a reply and give its usage so far. Nothing more is emitted for it.

        The id may be unknown or finished. The caller also cancels the reply's `respond` call.
        """

    def heard(self, reply_id: str, samples: int) -> None:
        """Report how much of a reply's audio the caller has played."""


class Engine(Protocol):
    @property
    def info(self) -> EngineInfo:
        """What the engine is and can do. Valid once `start` has returned."""

    @property
    def healthy(self) -> bool:
        """Warm and able to serve."""

    def stats(self) -> EngineStats: ...

    async def start(self) -> None:
        """Load and warm the models. Raises `StartupError`."""

    async def aclose(self) -> None:
        """Release everything, also after a failed or cancelled `start`."""

    def open_session(
        self, emit: Emit, priority: Priority = LIVE
    ) -> AbstractAsyncContextManager[EngineSession]:
        """Begin one caller's session.

        Cheap, and cannot fail. Leaving the context ends all of the session's work.
        """
