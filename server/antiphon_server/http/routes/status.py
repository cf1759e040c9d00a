"""`GET /health`, `/metrics` and `/v1/models`."""

from fastapi import APIRouter, Depends, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from antiphon_engine.contract.engine import ModelInfo
from antiphon_server.http.routes.common import ServiceDep, require_key
from antiphon_server.runtime.service import Service
from antiphon_server.transports.common.parsing import Json

router = APIRouter()


@router.get("/health")
async def health(service: ServiceDep) -> JSONResponse:
    if fault := service.unhealthy():
        return JSONResponse({"status": fault.code, "message": fault.message}, 503)
    return JSONResponse({"status": "ok"})


@router.get("/metrics", dependencies=[Depends(require_key)])
async def metrics(service: ServiceDep) -> Response:
    return Response(generate_latest(await service.scrape()), media_type=CONTENT_TYPE_LATEST)


@router.get("/v1/models", dependencies=[Depends(require_key)])
async def models(service: ServiceDep) -> Json:
    if not service.started and (fault := service.unhealthy()):
        raise fault
    first, *others = service.engine.info.models
    capacity = {
        "max_sessions": service.max_sessions,
        "kv_capacity_tokens": service.engine.info.kv_capacity_tokens,
        "takes_images": service.engine.info.takes_images,
    }
    data = [_describe(first, service) | capacity, *(_describe(m, service) for m in others)]
    known = [{key: value for key, value in entry.items() if value is not None} for entry in data]
    return {"object": "list", "data": known}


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
