"""The names that the docs show are the ones that the server has."""

import json
import re
import shlex

import pytest

from antiphon_server.setup.flags import SETTINGS, flag_of, parse_config
from tests.support.mcp_server import mcp_server
from tests.support.paths import ROOT
from tests.support.server import serving

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(language):
    text = "\n".join(page.read_text() for page in PAGES)
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def test_the_settings_page_lists_exactly_the_flags():
    first_cells = re.findall(r"^\| (`--.*?) \|", (ROOT / "docs/settings.md").read_text(), re.M)
    assert set(re.findall(r"--[a-z-]+", " ".join(first_cells))) == set(map(flag_of, SETTINGS))


def test_every_serve_command_parses():
    commands = re.findall(r"antiphon serve\b(.*)", "".join(blocks("sh")).replace("\\\n", " "))
    assert len(commands) >= 10
    for flags in commands:
        parse_config(shlex.split(flags.removesuffix("&"), comments=True))


async def test_every_session_update_is_taken():
    updates = [block for block in blocks("json") if '"session.update"' in block]
    assert updates
    async with mcp_server() as clinic, serving("--mcp-servers", clinic.url) as server:
        for block in updates:
            update = json.loads(re.sub(r"http://[\d.:]+/mcp", clinic.url, block))
            async with server.connect() as caller:
                await caller.update(**update["session"])


async def test_the_operations_page_lists_every_metric():
    listed = set(re.findall(r"`(antiphon_\w+)", (ROOT / "docs/operations.md").read_text()))
    async with serving() as server:
        text = (await server.request("GET", "/metrics")).text
    served = set(re.findall(r"^# TYPE (antiphon_\w+)(?<!_created) ", text, re.M))
    assert served and served == listed - {"antiphon_worker_restarts_total"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text().lower(), re.MULTILINE)
            slugs = [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]
            assert anchor in slugs, (target, anchor)
