"""GET /v1/models"""

import time

from fastapi import APIRouter

from iron_serve.chat.conversation import Json
from iron_serve.chat.service import Service
from iron_serve.server.transport import LoadedService

STARTED = int(time.time())

router = APIRouter()


@router.get("/v1/models")
async def list_models(service: LoadedService) -> Json:
    return {"object": "list", "data": [_card(service)]}


@router.get("/v1/models/{name:path}")
async def retrieve_model(name: str, service: LoadedService) -> Json:
    service.check_name(name)
    return _card(service)


def _card(service: Service) -> Json:
    return {
        "id": service.name,
        "object": "model",
        "created": STARTED,
        "owned_by": "iron-serve",
        "context_length": service.context,
    }
