"""The chat page at /."""

from iron_serve.server.page.routes import router

__all__ = ["router"]
