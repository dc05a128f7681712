"""Every failure, in OpenAI's error shape."""

from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from iron_serve.errors import RequestError
from iron_serve.server.transport import json_response

RETRY_SECONDS = 2


def error_body(error: RequestError) -> dict[str, Any]:
    kind = (
        "server_error"
        if error.status >= 500
        else "rate_limit_error"
        if error.status == 429
        else "invalid_request_error"
    )
    return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}


def error_response(error: RequestError) -> Response:
    headers = {"Retry-After": str(RETRY_SECONDS)} if error.status in (429, 503) else None
    return json_response(error_body(error), error.status, headers)


def install(app: FastAPI) -> None:
    @app.exception_handler(RequestError)
    async def refused(_: Request, error: RequestError) -> Response:
        return error_response(error)

    @app.exception_handler(HTTPException)
    async def unroutable(request: Request, error: HTTPException) -> Response:
        cause = f" ({error.__cause__})" if error.__cause__ else ""
        message = f"{request.method} {request.url.path}: {error.detail}{cause}"
        response = error_response(RequestError(message, status=error.status_code))
        response.headers.update(error.headers or {})
        return response

    @app.exception_handler(RequestValidationError)
    async def invalid(_: Request, error: RequestValidationError) -> Response:
        first = error.errors()[0]
        if first["type"] == "json_invalid":
            message = f"The body is not valid JSON: {first['ctx']['error']} at character {first['loc'][1]}."
            return error_response(RequestError(message))
        param = ".".join(map(str, first["loc"][1:]))[:200] or None
        return error_response(
            RequestError(f"{param or 'body'}: {first['msg'].removeprefix('Value error, ')}", param=param)
        )
