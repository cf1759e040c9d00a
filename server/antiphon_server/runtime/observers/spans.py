"""Each turn as an OpenTelemetry trace. Spans hold times, counts, ids and codes, and no words."""

import asyncio
import functools
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import Span, SpanKind, StatusCode, Tracer, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from antiphon_engine.contract.engine import EngineInfo, ModelInfo, Usage
from antiphon_engine.contract.errors import BackendError
from antiphon_engine.contract.parts import Finished
from antiphon_engine.contract.tracing import PartName
from antiphon_server.session import events
from antiphon_server.session.items import ServerCallItem
from antiphon_server.session.response import Response
from antiphon_server.session.settings import SessionSettings

_LAST_EXPORT_S = 3.0
# The GenAI conventions have no name for transcribing or speaking, and allow one's own.
_OPERATIONS = {
    "listening": "transcribe",
    "language model": "chat",
    "voice": "synthesize_speech",
    "response": "invoke_agent",
    "tool": "execute_tool",
}
_W3C = TraceContextTextMapPropagator()


class Tracing:
    """Exports a server's spans. A provider of its own, because on Ray the global one is Ray's."""

    def __init__(self) -> None:
        resource = Resource.create({"service.name": "antiphon"})
        resource = resource.merge(OTELResourceDetector().detect())
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        self.watch = functools.partial(SessionSpans, self._provider.get_tracer("antiphon"))

    async def aclose(self) -> None:
        """Export the last spans.

        On a daemon thread, so that a collector that is down cannot hold up the exit.
        """
        exporting = threading.Thread(target=self._provider.shutdown, daemon=True)
        exporting.start()
        await asyncio.to_thread(exporting.join, _LAST_EXPORT_S)


@dataclass(slots=True, eq=False)
class _TurnSpan:
    span: Span
    open_steps: int = 0
    last_step_ended_ns: int | None = None
    committed_at_s: float | None = None
    has_counted_tokens: bool = False


@dataclass(slots=True, eq=False)
class _Step:
    """A span within a turn. It is also what an engine sees of its call to a part."""

    span: Span
    turn: _TurnSpan
    headers: Mapping[str, str]
    began_at_s: float
    has_output: bool = False
    is_finished: bool = False

    def note_output(self, output: object) -> None:
        if not self.has_output:
            self.has_output = True
            self.span.set_attribute("antiphon.first_output_ms", _ms_since(self.began_at_s))
        if isinstance(output, Finished):
            self.is_finished = True
            self.note_usage(output.usage)

    def note_usage(self, usage: Usage) -> None:
        self.turn.has_counted_tokens = True
        self.span.set_attribute("gen_ai.usage.input_tokens", usage.input_tokens)
        self.span.set_attribute("gen_ai.usage.output_tokens", usage.output_tokens)

    def fail(self, code: str) -> None:
        self.span.set_attribute("error.type", code)
        self.span.set_status(StatusCode.ERROR, code)

    def note_cancelled(self) -> None:
        self.span.set_attribute("antiphon.cancelled", True)


class SessionSpans:
    """Observes a session's events, and is the `SessionTrace` of its engine.

    A reply belongs to the latest turn that has had none. Any other reply is a turn of its own.
    """

    def __init__(
        self,
        tracer: Tracer,
        session_id: str,
        settings: SessionSettings,
        engine: EngineInfo,
        caller: Mapping[str, str],
    ) -> None:
        self._tracer = tracer
        self._session_id = session_id
        self._settings = settings
        self._models = {model.role: model for model in reversed(engine.models)}
        self._caller = _W3C.extract(caller, Context())
        self._listening: dict[str, _Step] = {}
        self._responses: dict[str, _Step] = {}
        self._tool_calls: dict[str, _Step] = {}
        self._unanswered: _TurnSpan | None = None
        self._speaking: _TurnSpan | None = None

    @property
    def headers(self) -> Mapping[str, str]:
        latest = next(reversed(self._listening.values()), None)
        return latest.headers if latest else self._headers_of(self._caller)

    @contextmanager
    def call(self, part: PartName) -> Iterator[_Step]:
        # The caller may begin another turn while this reply is still being spoken.
        if part == "language model" or self._speaking is None:
            self._speaking = self._turn_to_answer()
        model = self._models.get("voice" if part == "voice" else "language")
        step = self._begin(part, self._speaking, model)
        try:
            yield step
        except Exception as error:
            step.fail(error.code if isinstance(error, BackendError) else type(error).__name__)
            raise
        except (asyncio.CancelledError, GeneratorExit):
            if not step.is_finished:
                step.note_cancelled()
            raise
        finally:
            self._end(step)

    def observe(self, timed: events.TimedEvent) -> None:
        event = timed.event
        match event:
            case events.TranscriptDelta():
                self._listen(event.item_id)
            case events.AudioDelta():
                self._on_audio(self._responses[event.output.response_id], event)
            case events.SpeechStarted():
                self._drop_uncommitted()
                self._listen(event.item_id)
            case events.Committed():
                step = self._listen(event.item_id)
                step.turn.committed_at_s = time.monotonic()
                step.span.add_event("committed")
            case events.TranscriptCompleted() | events.TranscriptFailed():
                self._end_listening(event)
            case events.Cleared():
                self._drop_uncommitted()
            case events.ResponseCreated():
                step = self._begin("response", self._turn_to_answer(), self._models.get("duplex"))
                step.span.set_attribute("gen_ai.response.id", event.response.id)
                self._responses[event.response.id] = step
            case events.ResponseDone():
                self._end_response(event.response)
            case events.ToolCallStarted(events.Output(response_id, _, ServerCallItem() as call)):
                self._begin_tool_call(call, response_id)
            case events.ToolCallEnded(events.Output(item=ServerCallItem() as call)):
                self._end_tool_call(call)
            case events.ModelListened():
                self._note_answered(self._unanswered)
            case events.SessionUpdated():
                self._settings = event.settings
            case events.SessionEnded():
                for step in (self._listening | self._responses | self._tool_calls).values():
                    step.note_cancelled()
                    self._end(step)
                self._set_unanswered(None)

    def _listen(self, item_id: str) -> _Step:
        if item_id not in self._listening:
            turn = self._open_turn()
            turn.span.set_attribute("antiphon.item_id", item_id)
            self._listening[item_id] = self._begin("listening", turn, self._models.get("listening"))
            self._set_unanswered(turn if self._settings.type == "realtime" else None)
        return self._listening[item_id]

    def _end_listening(self, event: events.TranscriptCompleted | events.TranscriptFailed) -> None:
        step = self._listen(event.item_id)
        if isinstance(event, events.TranscriptFailed):
            step.fail(event.failure.code)
        else:
            step.span.set_attribute("antiphon.audio_ms", round(event.audio_s * 1000))
            step.span.set_attribute("antiphon.commit_to_final_ms", round(event.waited_s * 1000))
        self._end(self._listening.pop(event.item_id))

    def _drop_uncommitted(self) -> None:
        for item_id, step in list(self._listening.items()):
            if step.turn.committed_at_s is None:
                step.note_cancelled()
                self._end(self._listening.pop(item_id))
                self._note_answered(step.turn)

    def _on_audio(self, response: _Step, audio: events.AudioDelta) -> None:
        turn = response.turn
        if not response.has_output and turn.committed_at_s is not None:
            turn.span.set_attribute("antiphon.first_audio_ms", _ms_since(turn.committed_at_s))
        response.note_output(audio)

    def _end_response(self, response: Response) -> None:
        step = self._responses.pop(response.id)
        step.span.set_attribute("antiphon.status", response.status)
        # A sum over spans must count each token once.
        if not step.turn.has_counted_tokens:
            step.note_usage(response.usage or Usage())
        if response.failure:
            step.fail(response.failure.code)
        self._end(step)
        self._note_answered(step.turn)

    def _begin_tool_call(self, call: ServerCallItem, response_id: str) -> None:
        """A call that waited for approval has outlived its turn, and is one of its own."""
        response = self._responses.get(response_id)
        step = self._begin("tool", response.turn if response else self._open_turn())
        step.span.update_name(f"execute_tool {call.name}")
        step.span.set_attribute("gen_ai.tool.name", call.name)
        step.span.set_attribute("gen_ai.tool.call.id", call.call_id)
        step.span.set_attribute("gen_ai.tool.type", "extension")
        self._tool_calls[call.id] = step

    def _end_tool_call(self, call: ServerCallItem) -> None:
        if step := self._tool_calls.pop(call.id, None):
            if call.error:
                step.fail(call.error.type)
            self._end(step)

    def _note_answered(self, turn: _TurnSpan | None) -> None:
        """Stop waiting for a turn's reply.

        A reply that ends while a turn is still being heard was not that turn's answer.
        """
        is_being_heard = any(step.turn is turn for step in self._listening.values())
        if turn is self._unanswered and not is_being_heard:
            self._set_unanswered(None)

    def _turn_to_answer(self) -> _TurnSpan:
        self._unanswered = self._unanswered or self._open_turn()
        return self._unanswered

    def _set_unanswered(self, turn: _TurnSpan | None) -> None:
        earlier, self._unanswered = self._unanswered, turn
        if earlier:
            self._end_turn_if_over(earlier)

    def _open_turn(self) -> _TurnSpan:
        attributes = {"session.id": self._session_id}
        return _TurnSpan(self._tracer.start_span("turn", self._caller, SpanKind.SERVER, attributes))

    def _begin(self, name: str, turn: _TurnSpan, model: ModelInfo | None = None) -> _Step:
        provider = model.provider if model else None
        attributes = {
            "session.id": self._session_id,
            "gen_ai.conversation.id": self._session_id,
            "gen_ai.operation.name": _OPERATIONS[name],
            "gen_ai.provider.name": provider or "antiphon",
        }
        if model:
            attributes["gen_ai.request.model"] = model.name
        kind = SpanKind.CLIENT if provider else SpanKind.INTERNAL
        span = self._tracer.start_span(name, set_span_in_context(turn.span), kind, attributes)
        turn.open_steps += 1
        return _Step(span, turn, self._headers_of(set_span_in_context(span)), time.monotonic())

    def _end(self, step: _Step) -> None:
        turn = step.turn
        turn.open_steps -= 1
        turn.last_step_ended_ns = time.time_ns()
        step.span.end(turn.last_step_ended_ns)
        self._end_turn_if_over(turn)

    def _end_turn_if_over(self, turn: _TurnSpan) -> None:
        """End a turn's span once nothing more can join it.

        A turn that waited in vain for a reply ends when its last step did.
        """
        if turn.span.is_recording() and not turn.open_steps and turn is not self._unanswered:
            turn.span.end(turn.last_step_ended_ns)

    def _headers_of(self, context: Context) -> Mapping[str, str]:
        headers = {"X-Session-Id": self._session_id}
        _W3C.inject(headers, context)
        return headers


def _ms_since(start_s: float) -> int:
    return round((time.monotonic() - start_s) * 1000)
