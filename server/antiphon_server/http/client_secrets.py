"""Expiring secrets for browsers. They are sealed and not stored, so any replica accepts them."""

import base64
import hashlib
import secrets
import time
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field

import orjson
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from antiphon_server.session.errors import Refused
from antiphon_server.session.limits import MAX_CLIENT_SECRET_CHARS, MAX_EVENT_BYTES
from antiphon_server.transports.common.parsing import Json

_PREFIX = "ek_"
_NONCE_BYTES = 16


@dataclass(frozen=True, slots=True)
class Grant:
    """What a secret carries. Its holder can neither read nor change it."""

    expires_at_s: int
    session: Json
    agent: str | None = None
    """The only agent that it opens."""
    variables: Mapping[str, str] = field(default_factory=dict, repr=False)

    @property
    def expired(self) -> bool:
        return time.time() >= self.expires_at_s


def issuer_of(credential: str) -> str:
    """The name of the key that a secret claims to be from: `ek_BODY.NONCE.NAME`."""
    return credential.rpartition(".")[2] if credential.count(".") == 2 else ""


class ClientSecrets:
    """Issues and reads the secrets of one key."""

    def __init__(self, api_key: str, key_name: str) -> None:
        """Derives the sealing key with scrypt. It blocks, so call it in a thread."""
        self._suffix = f".{key_name}"
        # Stretched, so that holding a secret gives no cheap way to test guesses at the API key.
        key = hashlib.scrypt(
            api_key.encode(), salt=b"antiphon client secret", n=1 << 14, r=8, p=1, dklen=32
        )
        self._cipher = AESGCM(key)

    def issue(self, grant: Grant) -> str:
        payload = orjson.dumps([grant.expires_at_s, grant.session, grant.agent, grant.variables])
        # Text that does not fit even at a tenth of its size is refused without being compressed.
        if len(payload) <= 10 * MAX_CLIENT_SECRET_CHARS:
            # A compressed length would tell a visitor who chooses one value about the others.
            packed = zlib.compress(payload, 0 if grant.variables else -1)
            nonce = secrets.token_bytes(_NONCE_BYTES)
            body = _encode(self._cipher.encrypt(nonce, packed, None))
            secret = f"{_PREFIX}{body}.{_encode(nonce)}{self._suffix}"
            if len(secret) <= MAX_CLIENT_SECRET_CHARS:
                return secret
        most = MAX_CLIENT_SECRET_CHARS
        limit = f"A client secret carries its session in at most {most} characters."
        remedy = "Send long fields with 'session.update' instead."
        if grant.agent:
            remedy = "Give the agent's variables shorter values."
        raise Refused("session_too_large", f"{limit} {remedy}", "session")

    def read(self, secret: str) -> Grant | None:
        """The grant in one of our secrets, expired or not."""
        body, _, nonce = secret.removeprefix(_PREFIX).removesuffix(self._suffix).partition(".")
        try:
            packed = self._cipher.decrypt(_decode(nonce), _decode(body), None)
            payload = zlib.decompressobj().decompress(packed, MAX_EVENT_BYTES)
            expires_at_s, session, agent, variables = orjson.loads(payload)
            return Grant(int(expires_at_s), dict(session), agent, dict(variables))
        except (InvalidTag, ValueError, TypeError, zlib.error):
            return None  # With no API key, anyone can seal.


def _encode(data: bytes) -> str:
    """Encode in only those characters that a WebSocket subprotocol may hold."""
    return base64.urlsafe_b64encode(data).decode().rstrip("=")


def _decode(text: str) -> bytes:
    """Raises `ValueError`, also for another spelling of the same bytes."""
    data = base64.urlsafe_b64decode(text + "===")
    if _encode(data) != text:
        raise ValueError("This is not as it was issued.")
    return data
