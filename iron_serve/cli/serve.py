"""Serve Gemma 4 through the OpenAI, Anthropic and Ollama APIs."""

import argparse
import ipaddress
import logging
import re
import socket
from typing import TYPE_CHECKING

from iron_serve.cli.options import add_engine_settings, add_model_settings, between, duration, settings
from iron_serve.errors import StartupError

if TYPE_CHECKING:
    from iron_serve.chat.service import Service
    from iron_serve.server.access import Access

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_settings(parser)
    add_engine_settings(parser)
    add = parser.add_argument

    def repeatable(flag: str, metavar: str, meaning: str, dest: str) -> None:
        add(flag, action="append", default=[], metavar=metavar, dest=dest, help=f"{meaning}; repeatable")

    add("--idle-unload", type=duration, metavar="TIME", help="free the model after this long unused, such as 10m")
    add("--host", default="127.0.0.1", help="address to listen on (default: %(default)s)")
    add("--port", type=between(0, 65535), default=8000, help="(default: %(default)s)")
    add("--api-key", type=key, metavar="KEY", help="require this key; other users cannot see it in IRON_SERVE_API_KEY")
    add("--allow-no-key", action="store_true", help="listen beyond this machine without a key")
    repeatable("--alias", "NAME", "another name for the model, for clients that send a fixed one", "aliases")
    repeatable("--allow-origin", "URL", "let pages from this origin call the server", "origins")
    repeatable("--allow-host", "NAME", "without a key, accept this name in the Host header", "hosts")


def run(arguments: argparse.Namespace) -> None:
    from iron_serve.loading import load_service
    from iron_serve.server.run import Server

    listener, access, url = open_port(arguments)

    def load() -> "Service":
        service = load_service(settings(arguments))
        log.info("Serving at %s/v1, with a chat page at %s", url, url)
        return service

    Server(access, load).serve_on(listener)


def open_port(arguments: argparse.Namespace) -> tuple[socket.socket, "Access", str]:
    """Return the listening socket, who may use it, and its URL."""
    from iron_serve.server.access import Access
    from iron_serve.server.run import listen

    listener = listen(arguments.host, arguments.port)
    address, port = listener.getsockname()[:2]
    if not (ipaddress.ip_address(address).is_loopback or arguments.api_key or arguments.allow_no_key):
        listener.close()
        raise StartupError(
            f"anyone who can reach {arguments.host} could use the model. Set --api-key, or --allow-no-key"
        )
    origins = tuple(origin.lower().rstrip("/") for origin in arguments.origins)
    access = Access(origins, tuple(host.lower() for host in arguments.hosts), arguments.api_key)
    return listener, access, f"http://{f'[{address}]' if ':' in address else address}:{port}"


def key(text: str) -> str:
    if not re.fullmatch(r"[!-~]+", text):
        raise argparse.ArgumentTypeError("must be printable ASCII with no spaces, and not empty")
    return text
