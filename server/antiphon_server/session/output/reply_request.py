"""Builds what the engine is asked from a response's options."""

from antiphon_engine.contract.engine import HistoryEntry, ReplyRequest
from antiphon_server.session.response import ResponseOptions
from antiphon_server.session.tools.offer import Offer


def reply_request(
    options: ResponseOptions, history: tuple[HistoryEntry, ...], offer: Offer
) -> ReplyRequest:
    settings = options.settings
    max_tokens = settings.max_output_tokens
    return ReplyRequest(
        instructions="\n\n".join(filter(None, (settings.instructions, offer.note))),
        history=history,
        spoken=settings.spoken,
        voice=settings.audio.output.voice,
        speed=settings.audio.output.speed,
        max_output_tokens=None if max_tokens == "inf" else max_tokens,
        truncate_history=settings.truncation != "disabled",
        tools=offer.tools,
        tool_choice=offer.choice,
        parallel_tool_calls=settings.parallel_tool_calls,
        out_of_band=options.out_of_band,
        recite=options.recite,
        pronunciations=settings.agent.pronunciations if settings.agent else (),
        reasoning_effort=settings.reasoning.effort if settings.reasoning else None,
        temperature=settings.temperature,
    )
