"""The server's end of its connections to MCP servers.

The `mcp` SDK takes seconds to import, so only `load` imports the modules that use it.
"""

import asyncio
import importlib

_is_loaded = False


async def load() -> None:
    """Import `connection` on a thread. After this, an import of it holds up no caller."""
    global _is_loaded
    if not _is_loaded:
        await asyncio.to_thread(importlib.import_module, f"{__name__}.connection")
        _is_loaded = True
