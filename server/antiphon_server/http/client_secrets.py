"""Expiring secrets for browsers. They are signed and not stored, so any replica accepts them."""

import base64
import hashlib
import hmac
import secrets
import time
import zlib
from dataclasses import dataclass

import orjson

from antiphon_server.session.errors import Refused
from antiphon_server.session.limits import MAX_CLIENT_SECRET_CHARS, MAX_EVENT_BYTES
from antiphon_server.transports.common.parsing import Json

_PREFIX = "ek_"


@dataclass(frozen=True, slots=True)
class Grant:
    """What a secret carries."""

    expires_at_s: int
    session: Json

    @property
    def expired(self) -> bool:
        return time.time() >= self.expires_at_s


def issuer_of(credential: str) -> str:
    """The name of the key that a secret claims to be from: `ek_BODY.SIGNATURE.NAME`."""
    return credential.rpartition(".")[2] if credential.count(".") == 2 else ""


class ClientSecrets:
    """Issues and reads the secrets of one key."""

    def __init__(self, api_key: str, key_name: str) -> None:
        """Derives the signing key with scrypt. It blocks, so call it in a thread."""
        self._suffix = f".{key_name}"
        # Stretched, so that holding a secret gives no cheap way to test guesses at the API key.
        self._key = hashlib.scrypt(
            api_key.encode(), salt=b"antiphon client secret", n=1 << 14, r=8, p=1
        )

    def issue(self, grant: Grant) -> str:
        payload = orjson.dumps([grant.expires_at_s, secrets.token_hex(8), grant.session])
        # Text that does not fit even at a tenth of its size is refused without being compressed.
        if len(payload) <= 10 * MAX_CLIENT_SECRET_CHARS:
            body = _encode(zlib.compress(payload))
            secret = f"{_PREFIX}{body}.{self._sign(body)}{self._suffix}"
            if len(secret) <= MAX_CLIENT_SECRET_CHARS:
                return secret
        raise Refused(
            "session_too_large",
            f"A client secret carries its session in at most {MAX_CLIENT_SECRET_CHARS} characters."
            " Send long fields with 'session.update' instead.",
            "session",
        )

    def read(self, secret: str) -> Grant | None:
        """The grant in one of our secrets, expired or not."""
        body, _, signature = secret.removeprefix(_PREFIX).removesuffix(self._suffix).partition(".")
        if not hmac.compare_digest(signature.encode(), self._sign(body).encode()):
            return None
        try:
            packed = base64.urlsafe_b64decode(body + "===")
            payload = zlib.decompressobj().decompress(packed, MAX_EVENT_BYTES)
            expires_at_s, _, session = orjson.loads(payload)
            return Grant(int(expires_at_s), dict(session))
        except (ValueError, TypeError, zlib.error):
            return None  # With no API key, anyone can sign.

    def _sign(self, body: str) -> str:
        return _encode(hmac.digest(self._key, body.encode(), "sha256"))


def _encode(data: bytes) -> str:
    """Only characters that a WebSocket subprotocol may hold."""
    return base64.urlsafe_b64encode(data).decode().rstrip("=")
