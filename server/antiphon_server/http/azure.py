"""Azure OpenAI's paths, as other names for ours."""

import re

from starlette.types import ASGIApp, Receive, Scope, Send

_AZURE_PREFIX = re.compile(r"/openai(?:/v1)?(?:/deployments/[^/]+)?/")


class AzurePaths:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        root = scope.get("root_path", "")
        path = scope.get("path", "").removeprefix(root)
        if prefix := _AZURE_PREFIX.match(path):
            scope = {**scope, "path": f"{root}/v1/{path[prefix.end() :]}"}
        await self._app(scope, receive, send)
