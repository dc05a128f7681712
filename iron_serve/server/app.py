"""Assemble the HTTP application."""

from importlib.metadata import version

from fastapi import FastAPI

from iron_serve.chat.service import Service
from iron_serve.server import errors, guards, metrics, page
from iron_serve.server.access import Access
from iron_serve.server.anthropic import messages
from iron_serve.server.ollama import catalogue, generate
from iron_serve.server.openai import chat, completions, models, responses, transcriptions
from iron_serve.server.transport import LoadedService


def create_app(access: Access, service: Service | None = None) -> FastAPI:
    """Until `app.state.service` is set, every endpoint answers 503."""
    app = FastAPI(title="iron-serve", version=version("iron-serve"), docs_url=None, redoc_url=None)
    app.state.service = service
    for protocol in (chat, completions, responses, models, transcriptions, messages, generate, catalogue, page):
        app.include_router(protocol.router)
    errors.install(app)

    @app.get("/health")
    async def health(service: LoadedService) -> dict[str, str]:
        return {"status": "ok", "device": service.engine.device}

    guards.install(app, access)
    metrics.install(app)  # last, so that it sees what the guards refuse
    return app
