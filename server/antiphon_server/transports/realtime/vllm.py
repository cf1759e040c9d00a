"""The dialect of `vllm serve`'s realtime endpoint."""

import time
from collections import deque

from antiphon_engine.audio.framing import VOXTRAL_DEFAULT_FRAMING
from antiphon_engine.audio.pcm import LISTEN_RATE_HZ
from antiphon_server.session.errors import Refused
from antiphon_server.session.limits import MAX_NAME_CHARS
from antiphon_server.transports.common.parsing import Json
from antiphon_server.transports.realtime.dialect import Dialect

_TRANSCRIPTION_SESSION = {
    "type": "transcription",
    "audio": {
        "input": {"format": {"type": "audio/pcm", "rate": LISTEN_RATE_HZ}, "turn_detection": None}
    },
}


class VllmOrOpenAi(Dialect):
    """The dialect that is GA until a client shows that it speaks vLLM's.

    vLLM's clients use the same URL as OpenAI's, and are known by their `session.update`.

    Theirs has a `model` at the top level, and no `session`.
    """

    def __init__(self) -> None:
        super().__init__()
        self._is_vllm = False
        # For each turn that awaits its text, the empty commits that came after it.
        self._empty_commits: deque[int] = deque()

    def inbound(self, event: Json) -> list[Json]:
        kind = event.get("type")
        if kind == "session.update" and "session" not in event and "model" in event:
            self._is_vllm = True
            # Any model is taken, but it may be the name of an agent.
            model = str(event["model"])[:MAX_NAME_CHARS]
            return [{"type": kind, "session": _TRANSCRIPTION_SESSION | {"model": model}}]
        if not self._is_vllm or kind == "input_audio_buffer.append":
            return [event]
        if kind == "input_audio_buffer.commit":
            # Their other commit starts recognition, which here starts with the audio.
            return [event] if event.get("final") else []
        raise Refused("unknown_event", f"Unknown event type: {str(kind)[:80]}")

    def outbound(self, event: Json) -> list[Json]:
        kind = event["type"]
        if kind == "session.created":
            return [event | {"id": event["session"]["id"], "created": int(time.time())}]
        if not self._is_vllm:
            return [event]
        match kind.removeprefix("conversation.item.input_audio_transcription."):
            case "delta":
                return [{"type": "transcription.delta", "delta": event["delta"]}]
            case "completed":
                return [_done(event["transcript"], event["usage"]["seconds"]), *self._empties()]
            case "input_audio_buffer.committed":
                self._empty_commits.append(0)
            case "error" if event["error"]["code"] == "input_audio_buffer_commit_empty":
                if not self._empty_commits:
                    return [_done("", 0)]
                self._empty_commits[-1] += 1
            case "error":
                error = event["error"]
                code = "invalid_audio" if error["param"] == "audio" else error["code"]
                return [{"type": "error", "error": error["message"], "code": code}]
            case "failed":
                message = event["error"]["message"]
                failed = {"type": "error", "error": message, "code": "processing_error"}
                return [failed, *self._empties()]
        return []

    def _empties(self) -> list[Json]:
        count = self._empty_commits.popleft() if self._empty_commits else 0
        return [_done("", 0) for _ in range(count)]


def _done(text: str, audio_s: float) -> Json:
    steps = VOXTRAL_DEFAULT_FRAMING.total_steps(round(audio_s * LISTEN_RATE_HZ))
    prompt = VOXTRAL_DEFAULT_FRAMING.prompt_tokens if steps else 0
    usage = {"prompt_tokens": prompt, "completion_tokens": steps, "total_tokens": prompt + steps}
    return {"type": "transcription.done", "text": text, "usage": usage}
