"""Stands in for the language model where a reply's text is already written."""

from collections.abc import AsyncGenerator

from antiphon_engine.contract.engine import ModelInfo, ReplyRequest, Usage
from antiphon_engine.contract.parts import Finished, Generated, ModelOutput


class Recital:
    info = ModelInfo("recital", "language")
    calls_tools = False

    async def start(self) -> None:
        pass

    async def aclose(self) -> None:
        pass

    async def generate(self, request: ReplyRequest) -> AsyncGenerator[ModelOutput]:
        yield Generated(request.recite, Usage())
        yield Finished(Usage(), hit_limit=False)
