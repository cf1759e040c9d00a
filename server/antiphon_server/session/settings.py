"""A session's settings, in the shape of OpenAI's session object."""

from typing import Annotated, Any, Literal, Self, cast

from pydantic import (
    BaseModel,
    ConfigDict,
    Discriminator,
    Field,
    PrivateAttr,
    Tag,
    field_validator,
)

from antiphon_engine.audio.pcm import G711_RATE_HZ, Encoding, bytes_per_sample
from antiphon_server.session.agent import Agent
from antiphon_server.session.limits import (
    MAX_IMAGE_CHARS,
    MAX_MCP_SERVERS,
    MAX_NAME_CHARS,
    MAX_TEXT_CHARS,
    MAX_TOOLS,
)
from antiphon_server.session.tools.mcp_tool import McpTool

Name = Annotated[str, Field(max_length=MAX_NAME_CHARS)]
Text = Annotated[str, Field(max_length=MAX_TEXT_CHARS)]
Modalities = Annotated[list[Literal["text", "audio"]], Field(min_length=1, max_length=2)]
MaxOutputTokens = Annotated[int, Field(ge=1, le=1 << 31)] | Literal["inf"]
Eagerness = Literal["low", "medium", "high", "auto"]


class Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class AudioFormat(Frozen):
    type: Encoding = "audio/pcm"
    rate: Literal[8000, 16000, 22050, 24000, 32000, 44100, 48000] = 24000

    @property
    def rate_hz(self) -> int:
        return self.rate if self.type == "audio/pcm" else G711_RATE_HZ

    def duration_ms(self, size_bytes: int) -> float:
        return size_bytes * 1000 / (self.rate_hz * bytes_per_sample(self.type))


class _Detection(Frozen):
    create_response: bool = True
    interrupt_response: bool = True
    idle_timeout_ms: int | None = Field(default=None, ge=100, le=3_600_000)


class ServerVad(_Detection):
    type: Literal["server_vad"] = "server_vad"
    threshold: float = Field(default=0.5, ge=0, le=1)
    prefix_padding_ms: int = Field(default=300, ge=0, le=4000)
    silence_duration_ms: int = Field(default=500, ge=0, le=60_000)


class SemanticVad(_Detection):
    type: Literal["semantic_vad"]
    eagerness: Eagerness = "auto"


TurnDetection = Annotated[ServerVad | SemanticVad, Field(discriminator="type")]


class Transcription(Frozen):
    model: Name | None = None
    language: Name | None = None
    languages: list[Name] | None = None
    prompt: Text | None = None
    keywords: list[Name] | None = None
    temperature: float | None = Field(default=None, ge=0, le=1)
    # Antiphon's own. They are None until set, so that they are echoed only to those who know them.
    from_file: bool | None = None
    word_times: bool | None = None


class NoiseReduction(Frozen):
    type: Name | None = None


class AudioInput(Frozen):
    format: AudioFormat = AudioFormat()
    transcription: Transcription | None = Transcription()
    noise_reduction: NoiseReduction | None = None
    turn_detection: TurnDetection | None = ServerVad()

    @property
    def is_near_field(self) -> bool:
        return self.noise_reduction is not None and self.noise_reduction.type == "near_field"


class AudioOutput(Frozen):
    format: AudioFormat = AudioFormat()
    voice: Name = "alloy"
    speed: float = Field(default=1.0, ge=0.25, le=1.5)

    @field_validator("voice", mode="before")
    @classmethod
    def _custom_voice_by_id(cls, voice: object) -> object:
        return voice.get("id") if isinstance(voice, dict) else voice


class Audio(Frozen):
    input: AudioInput = AudioInput()
    output: AudioOutput = AudioOutput()


class FunctionTool(Frozen):
    type: Literal["function"] = "function"
    name: Name
    description: Text | None = None
    parameters: dict[str, Any] | None = None


class NamedFunction(Frozen):
    type: Literal["function"]
    name: Name


class NamedMcp(Frozen):
    type: Literal["mcp"]
    server_label: Name
    name: Name | None = None


def _kind_of_tool(tool: object) -> str:
    """A function tool may leave out its type."""
    kind = tool.get("type") if isinstance(tool, dict) else getattr(tool, "type", None)
    return "McpTool" if kind == "mcp" else "FunctionTool"


AnyTool = Annotated[
    Annotated[FunctionTool, Tag("FunctionTool")] | Annotated[McpTool, Tag("McpTool")],
    Discriminator(_kind_of_tool),
]


class RetentionRatio(Frozen):
    type: Literal["retention_ratio"]
    retention_ratio: float = Field(ge=0, le=1)


class Reasoning(Frozen):
    effort: Name | None = None


class SessionSettings(Frozen):
    type: Literal["realtime", "transcription"] = "realtime"
    model: Name = ""
    instructions: Text = ""
    output_modalities: Modalities = ["audio"]
    audio: Audio = Audio()
    tools: list[AnyTool] = Field(default=[], max_length=MAX_TOOLS)
    tool_choice: NamedFunction | NamedMcp | Literal["auto", "none", "required"] = "auto"
    parallel_tool_calls: bool | None = None
    max_output_tokens: MaxOutputTokens = "inf"
    truncation: Literal["auto", "disabled"] | RetentionRatio = "auto"
    include: list[Literal["item.input_audio_transcription.logprobs"]] | None = None
    tracing: Literal["auto"] | dict[str, Any] | None = None
    reasoning: Reasoning | None = None
    temperature: float | None = Field(default=None, ge=0, le=2)
    prompt: object = None
    record: bool | None = None
    """Antiphon's own. False keeps the session out of the server's call records."""
    ref_audio: str | None = Field(default=None, max_length=MAX_IMAGE_CHARS)
    ignored: dict[str, str] = Field(default={}, exclude=True)
    """The path of each field that was sent and has no effect, with the reason."""
    # No field, so that nothing a client sends can set it, and no dump holds it.
    _agent: Agent | None = PrivateAttr(default=None)

    @field_validator("tools")
    @classmethod
    def _refuse_repeated_label(cls, tools: list[AnyTool]) -> list[AnyTool]:
        labels = [tool.server_label for tool in tools if isinstance(tool, McpTool)]
        if len(labels) > MAX_MCP_SERVERS:
            raise ValueError(f"there may be at most {MAX_MCP_SERVERS} MCP servers")
        if len(set(labels)) < len(labels):
            raise ValueError("each MCP server needs a server_label of its own")
        return tools

    @field_validator("prompt")
    @classmethod
    def _refuse_stored_prompt(cls, prompt: object) -> None:
        if prompt is not None:
            raise ValueError("prompts stored at OpenAI cannot be read here; use 'instructions'")

    @field_validator("ref_audio")
    @classmethod
    def _refuse_address(cls, ref_audio: str | None) -> str | None:
        if ref_audio is not None and not ref_audio.startswith("data:"):
            raise ValueError("must be a data: URI, because the server fetches no URL or path")
        return ref_audio

    @property
    def agent(self) -> Agent | None:
        """The agent that these settings come from. Its instructions and tools are private."""
        # It is read for every frame, and `self._agent` goes through a slow `__getattr__`.
        return cast("dict[str, Agent | None]", self.__pydantic_private__)["_agent"]

    def for_agent(self, agent: Agent | None) -> Self:
        settings = self.model_copy()
        settings._agent = agent
        return settings

    @property
    def mcp_tools(self) -> list[McpTool]:
        return [tool for tool in self.tools if isinstance(tool, McpTool)]

    @property
    def wants_transcripts(self) -> bool:
        return self.audio.input.transcription is not None or self.type == "transcription"

    @property
    def spoken(self) -> bool:
        return "audio" in self.output_modalities
