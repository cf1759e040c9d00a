"""An MCP server as a session names it, in the shape of OpenAI's `mcp` tool."""

import re
from typing import Annotated, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    SecretStr,
    field_serializer,
    field_validator,
    model_validator,
)

from antiphon_engine.http_client import http_url
from antiphon_server.session.limits import MAX_NAME_CHARS, MAX_TOOLS

_Name = Annotated[str, Field(min_length=1, max_length=MAX_NAME_CHARS)]
_Secret = Annotated[SecretStr, Field(max_length=8192)]
_HEADER_NAME = re.compile(r"[A-Za-z0-9_-]+")
# These would send the request elsewhere, or change how it is framed.
_RESERVED_HEADER = re.compile(
    r"host|connection|upgrade|te|content-.*|.*-encoding|mcp-.*|proxy-.*|(x-)?forwarded.*", re.I
)
_CREDENTIAL_HEADER = re.compile(r"auth|key|token|secret|cookie|password", re.I)
# A shorter value would also be found in ordinary words.
_MIN_HIDDEN_CHARS = 8


def canonical_url(text: str) -> str:
    """One spelling for each address, which is both compared and used. Raises `ValueError`."""
    try:
        url = http_url(text.strip())
        canonical = f"{url.origin()}{url.raw_path_qs}"
    except ValueError:
        raise ValueError("must be an address such as http://127.0.0.1:9000/mcp") from None
    if url.raw_user is not None or url.raw_password is not None:
        raise ValueError("must hold no user name or password; use authorization or headers")
    return canonical


class _Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, hide_input_in_errors=True)


class ToolFilter(_Frozen):
    tool_names: list[_Name] | None = Field(default=None, max_length=MAX_TOOLS)
    read_only: bool | None = None

    def matches(self, name: str, is_read_only: bool) -> bool:
        is_named = self.tool_names is None or name in self.tool_names
        return is_named and self.read_only in (None, is_read_only)


class ApprovalFilter(_Frozen):
    always: ToolFilter | None = None
    never: ToolFilter | None = None


class McpTool(_Frozen):
    """As JSON it has no credentials. A Python dump keeps them, as `SecretStr`."""

    type: Literal["mcp"]
    server_label: _Name
    server_url: str | None = Field(default=None, max_length=8192, repr=False)
    """None stands for the session's earlier server with this label."""
    server_description: str | None = Field(default=None, max_length=8192)
    authorization: _Secret | None = Field(default=None, repr=False)
    headers: dict[_Name, _Secret] | None = Field(default=None, max_length=32, repr=False)
    allowed_tools: Annotated[list[_Name], Field(max_length=MAX_TOOLS)] | ToolFilter | None = None
    require_approval: Literal["always", "never"] | ApprovalFilter | None = None
    connector_id: object = None
    tunnel_id: object = None

    @field_validator("server_url")
    @classmethod
    def _canonical(cls, url: str | None) -> str | None:
        return None if url is None else canonical_url(url)

    @field_validator("connector_id", "tunnel_id")
    @classmethod
    def _refuse_hosted(cls, value: object) -> None:
        if value is not None:
            raise ValueError("connectors and tunnels exist only at OpenAI; use server_url")

    @model_validator(mode="after")
    def _check_headers(self) -> Self:
        for name in self.headers or {}:
            if not _HEADER_NAME.fullmatch(name) or _RESERVED_HEADER.fullmatch(name):
                raise ValueError(f"the header {name!r} cannot be set")
            if name.lower() == "authorization" and self.authorization:
                raise ValueError("give either authorization or an Authorization header")
        if not all(
            text.isascii() and text.isprintable() for text in self.request_headers().values()
        ):
            raise ValueError("authorization and headers must be printable ASCII, on one line")
        return self

    @field_serializer("authorization", "headers", when_used="json")
    def _leave_out(self, _credentials: object) -> None:
        return None

    @field_serializer("server_url", when_used="json")
    def _without_query(self, url: str | None) -> str | None:
        return url and url.partition("?")[0]

    def request_headers(self) -> dict[str, str]:
        given = (self.headers or {}).items()
        headers = {name: value.get_secret_value().strip() for name, value in given}
        if self.authorization and (token := self.authorization.get_secret_value().strip()):
            headers["Authorization"] = f"Bearer {token.removeprefix('Bearer ')}"
        return headers

    def secrets(self) -> list[str]:
        """The credentials, without a word such as Bearer before them."""
        named = [*self.request_headers().items(), *http_url(self.server_url or "").query.items()]
        values = (text.split(" ", 1)[-1] for name, text in named if _CREDENTIAL_HEADER.search(name))
        return [value for value in values if len(value) >= _MIN_HIDDEN_CHARS]

    def allows(self, name: str, is_read_only: bool) -> bool:
        allowed = self.allowed_tools
        if isinstance(allowed, ToolFilter):
            return allowed.matches(name, is_read_only)
        return allowed is None or name in allowed

    def needs_approval(self, name: str, is_read_only: bool) -> bool:
        """Unless the rule says that it does not."""
        rule = self.require_approval
        if not isinstance(rule, ApprovalFilter):
            return rule != "never"
        if rule.always and rule.always.matches(name, is_read_only):
            return True
        # An empty filter is what some clients send for none.
        never = rule.never if rule.never != ToolFilter() else None
        return not (never and never.matches(name, is_read_only))
