"""`GET /health`, `/metrics` and `/v1/models`."""

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.registry import Collector

from antiphon_engine.contract.engine import ModelInfo
from antiphon_server.http.routes.common import AccessDep, KeyDep, ServiceDep
from antiphon_server.runtime.observers.metrics import KeyMetrics
from antiphon_server.runtime.service import Service
from antiphon_server.session.agent import Agent
from antiphon_server.transports.common.errors import HttpRefused
from antiphon_server.transports.common.parsing import Json

router = APIRouter()

_OPENAI_SPEECH_MODELS = ("gpt-live", "-realtime", "-transcribe", "whisper-1", "tts-1", "-tts")


@router.get("/health")
async def health(service: ServiceDep) -> JSONResponse:
    if fault := service.unhealthy():
        return JSONResponse({"status": fault.code, "message": fault.message}, 503)
    return JSONResponse({"status": "ok"})


@router.get("/metrics")
async def metrics(request: Request, access: AccessDep, key: KeyDep) -> Response:
    page: Collector = await request.app.state.scrape()
    if not access.sees_all_usage(key):
        page = KeyMetrics(page, key.name)
    return Response(generate_latest(page), media_type=CONTENT_TYPE_LATEST)


@router.get("/v1/models")
async def models(service: ServiceDep, key: KeyDep) -> Json:
    if not service.started and (fault := service.unhealthy()):
        raise fault
    first, *others = service.engine.info.models
    capacity = {
        "max_sessions": service.admission.max_sessions,
        "kv_capacity_tokens": service.engine.info.kv_capacity_tokens,
        "takes_images": service.engine.info.takes_images,
    }
    data = [_describe(first, service) | capacity, *(_describe(m, service) for m in others)]
    data += map(_describe_agent, service.agents.usable_by(key.name))
    known = [{name: value for name, value in entry.items() if value is not None} for entry in data]
    return {"object": "list", "data": known}


@router.get("/v1/models/{name:path}")
async def one_model(name: str, service: ServiceDep, key: KeyDep) -> Json:
    """One entry of the list of models.

    A name of one of OpenAI's speech models stands for the first, as it does in a session.
    """
    listed: list[Json] = (await models(service, key))["data"]
    for model in listed:
        if model["id"] == name:
            return model
    if any(part in name for part in _OPENAI_SPEECH_MODELS):
        return listed[0] | {"id": name}
    raise HttpRefused(404, "model_not_found", "There is no such model. /v1/models lists them.")


def _describe_agent(agent: Agent) -> Json:
    variables = {name: {"required": value is None} for name, value in agent.variables.items()}
    return {
        "id": agent.name,
        "object": "model",
        "created": 0,
        "owned_by": "antiphon",
        "role": "agent",
        "description": agent.description,
        "variables": variables,
    }


def _describe(model: ModelInfo, service: Service) -> Json:
    return {
        "id": model.name,
        "object": "model",
        "created": 0,
        "owned_by": "antiphon",
        "engine": service.engine.info.name,
        "simulated": service.engine.info.simulated,
        "role": model.role,
        "max_model_len": model.max_model_len,
        "voices": [{"name": v.name, "language": v.locale} for v in model.voices] or None,
    }
