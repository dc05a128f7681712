"""What Ollama's clients ask before they chat: /api/tags, /api/ps, /api/show and /api/version."""

import hashlib
from datetime import UTC, datetime

from fastapi import APIRouter, Response
from pydantic import AliasChoices, Field

from iron_serve.chat.conversation import Json
from iron_serve.chat.service import Service
from iron_serve.server.transport import LoadedService
from iron_serve.server.wire import Wire

API_VERSION = "0.13.4"  # clients compare this with Ollama's releases to learn what they may send
STARTED = datetime.now(UTC).isoformat()
NEVER = "9999-01-01T00:00:00+00:00"

router = APIRouter()


class ShowRequest(Wire):
    model: str = Field(validation_alias=AliasChoices("model", "name"))


@router.head("/")
async def heartbeat() -> Response:
    return Response()


@router.get("/api/version")
async def version() -> Json:
    return {"version": API_VERSION}


@router.get("/api/tags")
async def tags(service: LoadedService) -> Json:
    return {"models": [_card(service) | {"modified_at": STARTED}]}


@router.get("/api/ps")
async def running(service: LoadedService) -> Json:
    return {"models": [_card(service) | {"expires_at": NEVER, "context_length": service.context}]}


@router.post("/api/show")
async def show(body: ShowRequest, service: LoadedService) -> Json:
    service.check_name(body.model)
    able = {"completion": True, "tools": service.can_call_tools, "thinking": service.can_think}
    able["vision"] = service.takes("image")
    family = _family(service)
    return {
        "capabilities": [name for name, has in able.items() if has],
        "details": _card(service)["details"],
        "model_info": {"general.architecture": family, f"{family}.context_length": service.context},
        "modified_at": STARTED,
        "parameters": f"num_ctx {service.context}",
        "template": "{{ .Prompt }}",  # what Ollama shows for a model whose prompt it renders itself
    }


def _card(service: Service) -> Json:
    details = {"family": _family(service), "families": [_family(service)]}
    digest = hashlib.sha256(service.name.encode()).hexdigest()  # clients only use it as an identifier
    return {"name": service.name, "model": service.name, "digest": digest, "details": details}


def _family(service: Service) -> str:
    return "gemma4" if service.can_think else "llama"
