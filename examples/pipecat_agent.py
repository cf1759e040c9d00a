"""A Pipecat bot on Realtime, or with LIVE=1 on Live. See console.py for how to run it."""

import asyncio

from console import ADDRESS, KEY, LIVE, log, weather_in
from pipecat.frames.frames import LLMRunFrame
from pipecat.pipeline.pipeline import Pipeline
from pipecat.processors.aggregators.llm_context import LLMContext
from pipecat.processors.aggregators.llm_response_universal import LLMContextAggregatorPair
from pipecat.services.llm_service import FunctionCallParams
from pipecat.services.openai.live.llm import OpenAILiveLLMService
from pipecat.services.openai.realtime.llm import OpenAIRealtimeLLMService
from pipecat.services.openai.responses.llm import OpenAIResponsesLLMSettings
from pipecat_console import Output, run


async def get_weather(params: FunctionCallParams, city: str) -> None:
    """The weather in a city.

    Args:
        city: The city's name.
    """
    await params.result_callback(weather_in(city))


async def main() -> None:
    if LIVE:
        backend = OpenAIResponsesLLMSettings(model="any")
        llm = OpenAILiveLLMService(
            base_url=f"ws://{ADDRESS}/v1/live/sessions",
            api_key=KEY,
            delegation=OpenAILiveLLMService.ResponsesDelegation(backend),
        )
    else:
        llm = OpenAIRealtimeLLMService(base_url=f"ws://{ADDRESS}/v1/realtime", api_key=KEY)
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "developer" if LIVE else "user", "content": "Greet me."},
    ]
    user, assistant = LLMContextAggregatorPair(LLMContext(messages, tools=[get_weather]))
    user.add_event_handler("on_user_turn_message_added", lambda _, said: log("you", said.content))
    assistant.add_event_handler(
        "on_assistant_turn_stopped", lambda _, said: log("agent", said.content)
    )
    await run(Pipeline([user, llm, Output(), assistant]), LLMRunFrame())


asyncio.run(main())
