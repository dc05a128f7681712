"""The iron-serve command."""

import argparse
import ipaddress
import logging
import sys
from collections.abc import Callable
from importlib.metadata import version
from typing import TYPE_CHECKING

from iron_serve.errors import StartupError

if TYPE_CHECKING:
    from iron_serve.chat.service import Service

log = logging.getLogger("iron_serve")


def main() -> None:
    arguments = _parser().parse_args()
    logging.basicConfig(format="%(message)s")
    log.setLevel(logging.INFO)
    try:
        _serve(arguments)
    except StartupError as error:
        sys.exit(f"iron-serve: {' '.join(str(error).splitlines())}")
    except KeyboardInterrupt:
        sys.exit(130)


def _serve(arguments: argparse.Namespace) -> None:
    # Imported here so that --help is quick.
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
        service = load_service(arguments.model, arguments.threads, arguments.context, arguments.bits)
        log.info("Serving at http://%s:%d/v1", f"[{address}]" if ":" in address else address, port)
        return service

    origins = tuple(origin.lower().rstrip("/") for origin in arguments.allow_origin)
    Server(Access(origins, hosts), load).serve_on(listener)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("iron-serve", description="Serve Gemma 4 through an OpenAI-compatible API.")
    add = parser.add_argument
    add("--version", action="version", version=f"%(prog)s {version('iron-serve')}")
    add(
        "--model",
        default="gemma4",
        metavar="M",
        help="gemma4 (the default), gemma4:e2b, gemma4:e4b, a Hub repository, a folder or a .gguf file",
    )
    add("--device", choices=("auto", "cpu"), default="auto", help="where the model runs; auto takes the CPU")
    add("--host", default="127.0.0.1", help="address to listen on (default: %(default)s)")
    add("--port", type=_between(0, 65535), default=8000, help="(default: %(default)s)")
    add("--threads", type=_between(1, 1024), metavar="N", help="(default: one for each physical core)")
    add(
        "--context",
        type=_between(2, 2**24),
        metavar="N",
        help="most tokens in a prompt and its reply (default: 32768, or the model's limit if less)",
    )
    add(
        "--bits",
        type=int,
        choices=(4, 8, 16),
        default=8,
        help="for weights that are not Q4_0, Q4_1, Q6_K or Q8_0 already (default: %(default)s)",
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
    return parser


def _between(least: int, most: int) -> Callable[[str], int]:
    def number(text: str) -> int:
        if not least <= int(text) <= most:
            raise argparse.ArgumentTypeError(f"must be from {least} to {most}")
        return int(text)

    return number
