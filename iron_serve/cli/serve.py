"""Serve Gemma 4 through an OpenAI-compatible API."""

import argparse
import ipaddress
import logging
from typing import TYPE_CHECKING

from iron_serve.cli.options import add_engine_settings, add_model_settings, between, settings

if TYPE_CHECKING:
    from iron_serve.chat.service import Service

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_settings(parser)
    add_engine_settings(parser)
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="address to listen on (default: %(default)s)")
    add("--port", type=between(0, 65535), default=8000, help="(default: %(default)s)")
    add(
        "--alias",
        action="append",
        dest="aliases",
        metavar="NAME",
        help="another name for the model, for clients that send a fixed one; repeatable",
    )
    add(
        "--allow-origin",
        action="append",
        default=[],
        metavar="URL",
        help="let pages from this origin call the server; repeatable",
    )
    add(
        "--allow-host",
        action="append",
        default=[],
        metavar="NAME",
        help="accept this name in the Host header, as behind a proxy; repeatable",
    )


def run(arguments: argparse.Namespace) -> None:
    from iron_serve.loading import load_service
    from iron_serve.server.guards import Access
    from iron_serve.server.run import Server, listen

    listener = listen(arguments.host, arguments.port)
    address, port = listener.getsockname()[:2]
    hosts = tuple(host.lower() for host in arguments.allow_host)
    if not ipaddress.ip_address(address).is_loopback:
        log.warning("Listening beyond this machine: anyone who can reach port %d can use the model", port)
        hosts = hosts or ("*",)

    def load() -> "Service":
        service = load_service(settings(arguments))
        log.info("Serving at http://%s:%d/v1", f"[{address}]" if ":" in address else address, port)
        return service

    origins = tuple(origin.lower().rstrip("/") for origin in arguments.allow_origin)
    Server(Access(origins, hosts), load).serve_on(listener)
