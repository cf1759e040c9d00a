"""Builds what the engine is asked from a response's options."""

from antiphon_engine.contract.engine import HistoryEntry, NamedTool, ReplyRequest, Tool
from antiphon_server.session.response import ResponseOptions

_NO_PARAMETERS = {"type": "object", "properties": {}}


def reply_request(options: ResponseOptions, history: tuple[HistoryEntry, ...]) -> ReplyRequest:
    settings = options.settings
    choice, max_tokens = settings.tool_choice, settings.max_output_tokens
    return ReplyRequest(
        instructions=settings.instructions,
        history=history,
        spoken=settings.spoken,
        voice=settings.audio.output.voice,
        speed=settings.audio.output.speed,
        max_output_tokens=None if max_tokens == "inf" else max_tokens,
        truncate_history=settings.truncation != "disabled",
        tools=tuple(
            Tool(tool.name, tool.description or "", tool.parameters or _NO_PARAMETERS)
            for tool in settings.tools
        ),
        tool_choice=choice if isinstance(choice, str) else NamedTool(choice.name),
        parallel_tool_calls=settings.parallel_tool_calls,
        out_of_band=options.out_of_band,
        recite=options.recite,
        pronunciations=settings.agent.pronunciations if settings.agent else (),
        reasoning_effort=settings.reasoning.effort if settings.reasoning else None,
        temperature=settings.temperature,
    )
