"""Leads from a failed run to its record, so that it can be opened in the page."""

import contextlib
import re
import shlex
import shutil
import tempfile
from collections.abc import Collection
from pathlib import Path

from antiphon_server.client_socket.endpoint import Endpoint
from antiphon_server.client_socket.errors import ClientError
from antiphon_server.records.store import RecordStore
from antiphon_server.setup.keys import DEFAULT_KEY_NAME


async def link_to_record(endpoint: Endpoint, session_id: str) -> str | None:
    """The record's address in a running server's page, if that server has kept one."""
    with contextlib.suppress(ClientError):
        async for _ in endpoint.request("GET", f"calls/{session_id}"):
            pass
        return f"{re.sub('^ws', 'http', endpoint.name)}/#calls/{session_id}"
    return None


def keep_records(folder: Path, passed_ids: Collection[str], parent: Path | None) -> Path:
    """Move a private server's records to a new folder, without those of the runs that passed."""
    store = RecordStore(folder)
    for session_id in passed_ids:
        if record := store.find(DEFAULT_KEY_NAME, session_id):
            record.delete()
    kept = Path(tempfile.mkdtemp(prefix="replay-records-", dir=parent))
    for path in folder.iterdir():
        shutil.move(path, kept)
    return kept


def command_to_view(folder: Path) -> str:
    """The simulator starts at once, and reads records as well as any engine."""
    return f"antiphon serve --engine sim --record {shlex.quote(str(folder))}"
