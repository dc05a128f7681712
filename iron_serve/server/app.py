"""Assemble the HTTP application."""

from importlib.metadata import version

from fastapi import FastAPI
from fastapi.middleware.cors import CORSMiddleware

from iron_serve.chat.service import Service
from iron_serve.server import errors
from iron_serve.server.anthropic import messages
from iron_serve.server.guards import LOOPBACK_ORIGIN, Access, Guards
from iron_serve.server.ollama import catalogue, generate
from iron_serve.server.openai import chat, completions, models, responses, transcriptions
from iron_serve.server.transport import LoadedService


def create_app(access: Access, service: Service | None = None) -> FastAPI:
    """Until `app.state.service` is set, every endpoint answers 503."""
    app = FastAPI(title="iron-serve", version=version("iron-serve"), docs_url=None, redoc_url=None)
    app.state.service = service
    for protocol in (chat, completions, responses, transcriptions, models, messages, generate, catalogue):
        app.include_router(protocol.router)
    errors.install(app)

    @app.get("/health")
    async def health(_: LoadedService) -> dict[str, str]:
        return {"status": "ok"}

    app.add_middleware(
        CORSMiddleware,
        allow_origins=access.origins,
        allow_origin_regex=LOOPBACK_ORIGIN,
        allow_methods=["GET", "POST"],
        allow_headers=["*"],
    )
    app.add_middleware(Guards, access)  # added last, so it runs first
    return app
