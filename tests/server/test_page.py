"""How the page's files are served. tests/peers/browser runs the page itself."""

import re

from tests.support.paths import ROOT
from tests.support.server import serving

WEB = ROOT / "server" / "antiphon_server" / "http" / "web"
MEDIA_TYPES = {".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
ASSETS = sorted(path for path in WEB.iterdir() if path.name != "index.html")


async def test_the_page_and_every_asset_are_served_with_no_key():
    async with serving("--api-key", "secret") as server:
        page = await server.request("GET", "/")
        assert page.headers["content-type"] == "text/html; charset=utf-8"
        assert page.content == (WEB / "index.html").read_bytes()
        for path in ASSETS:
            response = await server.request("GET", f"/assets/{path.name}")
            assert response.content == path.read_bytes()
            assert response.headers["content-type"].startswith(MEDIA_TYPES[path.suffix])
            assert response.headers["x-content-type-options"] == "nosniff"


async def test_the_policy_allows_only_the_servers_own_files():
    async with serving() as server:
        policy = (await server.request("HEAD", "/")).headers["content-security-policy"]
    sources = dict(directive.split(" ", 1) for directive in policy.split("; "))
    assert sources["default-src"] == sources["frame-ancestors"] == "'none'"
    assert sources["script-src"] == sources["connect-src"] == "'self'"
    assert "unsafe" not in policy


async def test_an_unchanged_file_is_not_sent_again():
    async with serving() as server:
        first = await server.request("GET", "/assets/main.js")
        assert first.headers["cache-control"] == "no-cache"
        headers = {"If-None-Match": f"W/{first.headers['etag']}"}
        assert (await server.request("GET", "/assets/main.js", headers=headers)).status_code == 304
        assert (await server.request("GET", "/assets/app.js", headers=headers)).status_code == 200


async def test_no_other_file_is_served():
    async with serving() as server:
        for name in ("missing.js", "..%2Fapp.py", "%2E%2E", "index.html", "%00", "x" * 300):
            assert (await server.request("GET", f"/assets/{name}")).status_code == 404


def test_every_asset_is_named_by_a_relative_url_and_none_is_missing():
    links = re.findall(r'(?:href|src)="([^"#]+)"', (WEB / "index.html").read_text())
    named = {link.removeprefix("assets/") for link in links}
    for script in WEB.glob("*.js"):
        named |= set(re.findall(r'"(?:\./)?([^"]+\.js)"', script.read_text()))
    assert named == {path.name for path in ASSETS}
