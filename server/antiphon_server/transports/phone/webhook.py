"""OpenAI's `realtime.call.incoming` webhook, signed as Standard Webhooks describes."""

import base64
import hmac
import time

import orjson

from antiphon_engine import http_client
from antiphon_engine.contract.ids import new_id
from antiphon_server.transports.phone.line import Invitation

_DEADLINE_S = 10
_CREDENTIALS = ("authorization", "proxy-authorization")


class IncomingCallWebhook:
    """One call's announcement. Each try has the same id, so that a receiver can drop repeats."""

    def __init__(self, url: str, secret: str, call_id: str, invitation: Invitation) -> None:
        self._url = url
        self._key = base64.b64decode(secret.removeprefix("whsec_"))
        self._id = new_id("wh")
        headers = [
            {"name": name, "value": value}
            for name, value in invitation.sip_headers
            if name.lower() not in _CREDENTIALS
        ]
        event = {
            "object": "event",
            "id": new_id("evt"),
            "type": "realtime.call.incoming",
            "created_at": int(time.time()),
            "data": {"call_id": call_id, "sip_headers": headers},
        }
        self._body = orjson.dumps(event)

    async def send(self) -> None:
        """Raises `OSError`."""
        sent_at = str(int(time.time()))
        digest = hmac.digest(self._key, f"{self._id}.{sent_at}.".encode() + self._body, "sha256")
        headers = {
            "content-type": "application/json",
            "webhook-id": self._id,
            "webhook-timestamp": sent_at,
            "webhook-signature": f"v1,{base64.b64encode(digest).decode()}",
        }
        page = await http_client.post(self._url, self._body, headers, _DEADLINE_S)
        if not 200 <= page.status < 300:
            raise OSError(f"it answered with status {page.status}")
