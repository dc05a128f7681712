"""The page's files, and the two things that it asks for besides replies."""

from pathlib import Path

from fastapi import APIRouter, HTTPException, Response
from pydantic import BaseModel, Field

from iron_serve.chat.conversation import Json
from iron_serve.chat.markdown import split_settled
from iron_serve.server.guards import MOST_BODY_BYTES
from iron_serve.server.page.nodes import nodes
from iron_serve.server.transport import LoadedService, json_response

LONGEST_MARKDOWN = 2**16  # characters; the page shows a longer block as plain text
# Not from mimetypes, which on Windows asks the registry and may call a script plain text.
MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
FILES = {path.name: path for path in Path(__file__).with_name("static").iterdir() if path.suffix in MEDIA_TYPES}
HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src 'self' data:; "
        "media-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "X-DNS-Prefetch-Control": "off",  # or a link's host name would leave the machine unclicked
    "Cache-Control": "no-cache",
}

router = APIRouter(include_in_schema=False)


class Markdown(BaseModel):
    text: str = Field(max_length=LONGEST_MARKDOWN)
    growing: bool = False


@router.get("/")
def index() -> Response:
    return static_file("index.html")


@router.get("/page/static/{name}")
def static_file(name: str) -> Response:
    if name not in FILES:
        raise HTTPException(404)
    return Response(FILES[name].read_bytes(), 200, HEADERS, MEDIA_TYPES[FILES[name].suffix])


@router.get("/page/about")
async def about(service: LoadedService) -> Json:
    return {"model": service.name, "can_think": service.can_think, "most_body_bytes": MOST_BODY_BYTES}


@router.post("/page/markdown")
def markdown(body: Markdown) -> Response:
    """The page keeps the `settled` nodes for good, and sends only `rest` again, with what has come since."""
    settled, rest = split_settled(body.text) if body.growing else (body.text, "")
    return json_response({"settled": nodes(settled), "unsettled": nodes(rest, growing=True), "rest": rest})
