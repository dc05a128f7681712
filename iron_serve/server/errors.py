"""Every failure, in the shape of the protocol that its path belongs to."""

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from iron_serve.chat.conversation import Json
from iron_serve.errors import RequestError
from iron_serve.server.transport import json_response

RETRY_SECONDS = 2
ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
OPENAI_TYPES = {429: "rate_limit_error", 500: "server_error", 503: "server_error"}


def openai_error(error: RequestError) -> Json:
    kind = OPENAI_TYPES.get(error.status, "invalid_request_error")
    return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}


def anthropic_error(error: RequestError) -> Json:
    kind = ANTHROPIC_TYPES.get(error.status, "invalid_request_error")
    # Anthropic's errors have no code, so its clients recognise this one by these words.
    prefix = "prompt is too long: " if error.code == "context_length_exceeded" else ""
    return {"type": "error", "error": {"type": kind, "message": f"{prefix}{error}"}}


def ollama_error(error: RequestError) -> Json:
    return {"error": str(error)}


def error_response(path: str, error: RequestError) -> Response:
    shapes = {"/v1/messages": anthropic_error, "/api/": ollama_error}
    shape = next((shape for start, shape in shapes.items() if path.startswith(start)), openai_error)
    headers = {"Retry-After": str(RETRY_SECONDS)} if error.status in (429, 503) else None
    return json_response(shape(error), error.status, headers)


def install(app: FastAPI) -> None:
    @app.exception_handler(RequestError)
    async def refused(request: Request, error: RequestError) -> Response:
        return error_response(request.scope["path"], error)

    @app.exception_handler(HTTPException)
    async def unroutable(request: Request, error: HTTPException) -> Response:
        cause = f" ({error.__cause__})" if error.__cause__ else ""
        message = f"{request.method} {request.url.path}: {error.detail}{cause}"
        response = await refused(request, RequestError(message, status=error.status_code))
        response.headers.update(error.headers or {})
        return response

    @app.exception_handler(RequestValidationError)
    async def invalid(request: Request, error: RequestValidationError) -> Response:
        first = error.errors()[0]
        if first["type"] == "json_invalid":
            message = f"The body is not valid JSON: {first['ctx']['error']} at character {first['loc'][1]}."
            return await refused(request, RequestError(message))
        param = ".".join(map(str, first["loc"][1:]))[:200] or None
        message = f"{param or 'body'}: {first['msg'].removeprefix('Value error, ')}"
        return await refused(request, RequestError(message, param=param))
