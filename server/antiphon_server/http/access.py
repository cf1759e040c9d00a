"""Who may use the server: keys, client secrets, and the `Origin` and `Host` checks."""

import asyncio
import base64
import contextlib
import functools
import hmac
import ipaddress
from collections.abc import AsyncIterator
from typing import NamedTuple
from urllib.parse import urlsplit

from starlette.requests import HTTPConnection

from antiphon_server.http.client_secrets import ClientSecrets, Grant, issuer_of
from antiphon_server.runtime.admission.admission import KEY_REVOKED
from antiphon_server.runtime.service import Service
from antiphon_server.session.errors import Refused
from antiphon_server.setup.keys import DEFAULT_KEY_NAME, MAX_KEYS, ApiKey, Keys
from antiphon_server.transports.common.errors import HttpRefused

_KEY_SUBPROTOCOL = "openai-insecure-api-key."


class Caller(NamedTuple):
    """Whose key a socket or a call has come with."""

    key_name: str
    grant: Grant | None = None
    """For a caller who came with a client secret."""


class Access:
    def __init__(self, service: Service) -> None:
        config = service.config
        self._service = service
        self._origins = {origin.lower() for origin in config.allow_origin}
        self._hosts = {"localhost", config.host.lower(), *map(str.lower, config.allow_host)}
        self._cached_secrets = functools.lru_cache(MAX_KEYS + 1)(ClientSecrets)

    def check_request(self, connection: HTTPConnection, *, allows_basic: bool = False) -> ApiKey:
        """Admit a key, or anyone local where there is none. Raises `HttpRefused`."""
        if not self._service.config.needs_key:
            self._check_host_and_origin(connection)
            return self._service.admission.keys[DEFAULT_KEY_NAME]
        # Starlette decodes headers as Latin-1, so this gives back the bytes that were sent.
        offered = _credential(connection).encode("latin-1")
        if allows_basic and not offered:
            offered = _basic_password(connection)
        for key in self._service.admission.keys.values():
            if hmac.compare_digest(offered, key.value.encode()):
                return key
        message = "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY'."
        raise self._service.admission.counted(HttpRefused(401, "invalid_api_key", message))

    async def check_socket(self, connection: HTTPConnection, *, resuming: bool = False) -> Caller:
        """Also admit a client secret, in the name of the key that issued it.

        A secret's expiry stops new sessions, and not the return of one that is running.
        """
        credential = _credential(connection)
        issuer = self._service.admission.keys.get(issuer_of(credential))
        grant = (await self.secrets_of(issuer)).read(credential) if issuer else None
        if not (issuer and grant and self._service.config.needs_key):
            issuer = self.check_request(connection)
        if grant and grant.expired and not resuming:
            message = "The client secret has expired."
            raise self._service.admission.counted(
                HttpRefused(401, "client_secret_expired", message)
            )
        return Caller(issuer.name, grant)

    def is_operator(self, key: ApiKey) -> bool:
        """True of `--api-key`, and of anyone on a server with no key."""
        # The file may use the default name too, where there is no --api-key.
        return key.value == (self._service.config.api_key or "")

    def sees_all_usage(self, key: ApiKey) -> bool:
        """A key that can open no session is for monitoring."""
        return key.max_sessions == 0 or self.is_operator(key)

    @contextlib.asynccontextmanager
    async def while_valid(self, key: ApiKey) -> AsyncIterator[None]:
        """Cancel the block and raise `Refused` if the key is removed or gets a new value."""

        def check(keys: Keys) -> None:
            is_valid = key.name in keys and keys[key.name].value == key.value
            if not (is_valid or revocation.expired()):
                revocation.reschedule(0)

        self._service.key_listeners.append(check)
        try:
            async with asyncio.timeout(None) as revocation:
                check(self._service.admission.keys)
                yield
        except TimeoutError:
            if not revocation.expired():
                raise
            raise Refused("key_revoked", KEY_REVOKED) from None
        finally:
            self._service.key_listeners.remove(check)

    async def secrets_of(self, key: ApiKey) -> ClientSecrets:
        return await asyncio.to_thread(self._cached_secrets, key.value, key.name)

    def _check_host_and_origin(self, connection: HTTPConnection) -> None:
        """Refuse a request that names another host or comes from another site.

        With no key, these are all that keep another site's page from using the server.
        """
        host = connection.headers.get("host", "").lower()
        if not self._is_our_name(host):
            message = "This server has no key and does not answer to that Host. See --allow-host."
            raise self._service.admission.counted(HttpRefused(403, "host_not_allowed", message))
        origin = connection.headers.get("origin", "").lower()
        if origin and origin not in (f"http://{host}", f"https://{host}", *self._origins):
            message = "This server has no key and does not serve that Origin. See --allow-origin."
            raise self._service.admission.counted(HttpRefused(403, "origin_not_allowed", message))

    def _is_our_name(self, host: str) -> bool:
        try:
            name = urlsplit(f"//{host}").hostname or ""
            # DNS rebinding needs a name, so an address is safe.
            return name in self._hosts or bool(ipaddress.ip_address(name))
        except ValueError:
            return False


def _basic_password(connection: HTTPConnection) -> bytes:
    """Asterisk can send a key in no other way."""
    scheme, _, token = connection.headers.get("authorization", "").partition(" ")
    try:
        return base64.b64decode(token).partition(b":")[2] if scheme.lower() == "basic" else b""
    except ValueError:
        return b""


def _credential(connection: HTTPConnection) -> str:
    scheme, _, token = connection.headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        return token.strip()
    for protocol in connection.scope.get("subprotocols", ()):
        if protocol.startswith(_KEY_SUBPROTOCOL):
            return str(protocol.removeprefix(_KEY_SUBPROTOCOL))
    return connection.headers.get("api-key", "")  # As Azure's clients send it.
