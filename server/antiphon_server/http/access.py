"""Who may use the server: keys, client secrets, and the `Origin` and `Host` checks."""

import hmac
import ipaddress
from urllib.parse import urlsplit

from starlette.requests import HTTPConnection

from antiphon_server.http.client_secrets import ClientSecrets, Grant
from antiphon_server.setup.config import Config
from antiphon_server.transports.errors import HttpRefused

_KEY_SUBPROTOCOL = "openai-insecure-api-key."


class Access:
    def __init__(self, config: Config) -> None:
        self._api_key = config.api_key
        self._origins = {origin.lower() for origin in config.allow_origin}
        self._hosts = {"localhost", config.host.lower(), *map(str.lower, config.allow_host)}
        self.secrets = ClientSecrets(config.api_key)

    def check_request(self, connection: HTTPConnection) -> None:
        """Admit the API key, or anyone local where there is none. Raises `HttpRefused`."""
        if self._api_key is None:
            self._check_host_and_origin(connection)
        elif not self._is_api_key(_credential(connection)):
            message = "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY'."
            raise HttpRefused(401, "invalid_api_key", message)

    def check_socket(self, connection: HTTPConnection, *, resuming: bool) -> Grant | None:
        """Also admit a client secret, and return what it grants.

        A secret's expiry stops new sessions, and not the return of one that is running.
        """
        grant = self.secrets.read(_credential(connection))
        if grant is None or self._api_key is None:
            self.check_request(connection)
        if grant and grant.expired and not resuming:
            raise HttpRefused(401, "client_secret_expired", "The client secret has expired.")
        return grant

    def _is_api_key(self, credential: str) -> bool:
        # Starlette decodes headers as Latin-1, so this gives back the bytes that were sent.
        return hmac.compare_digest(credential.encode("latin-1"), (self._api_key or "").encode())

    def _check_host_and_origin(self, connection: HTTPConnection) -> None:
        """With no key, these are all that keep another site's page from using the server."""
        host = connection.headers.get("host", "").lower()
        if not self._is_our_name(host):
            message = "This server has no key and does not answer to that Host. See --allow-host."
            raise HttpRefused(403, "host_not_allowed", message)
        origin = connection.headers.get("origin", "").lower()
        if origin and origin not in (f"http://{host}", f"https://{host}", *self._origins):
            message = "This server has no key and does not serve that Origin. See --allow-origin."
            raise HttpRefused(403, "origin_not_allowed", message)

    def _is_our_name(self, host: str) -> bool:
        try:
            name = urlsplit(f"//{host}").hostname or ""
            # DNS rebinding needs a name, so an address is safe.
            return name in self._hosts or bool(ipaddress.ip_address(name))
        except ValueError:
            return False


def _credential(connection: HTTPConnection) -> str:
    scheme, _, token = connection.headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        return token.strip()
    for protocol in connection.scope.get("subprotocols", ()):
        if protocol.startswith(_KEY_SUBPROTOCOL):
            return str(protocol.removeprefix(_KEY_SUBPROTOCOL))
    return ""
