"""Serve from several replicas on Ray Serve, behind one address."""

import argparse
import ipaddress
import logging
import signal
import sys
from importlib.util import find_spec

from iron_serve.cli import serve
from iron_serve.cli.options import between, settings
from iron_serve.errors import StartupError

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    serve.add_arguments(parser)
    add = parser.add_argument
    add("--ray", metavar="ADDRESS", help="a running Ray cluster: auto, or HOST:PORT (default: start one here)")
    add("--replicas", type=between(1, 1024), metavar="N", help="(default: one on each machine of --ray, or else 2)")


def run(arguments: argparse.Namespace) -> None:
    if find_spec("ray") is None:
        raise StartupError("cluster needs Ray: in iron-serve's folder, run pip install '.[ray]'")

    from iron_serve.cluster.deployment import configure_ray, deployed

    configure_ray(local=arguments.ray is None)

    from iron_serve.cluster.gateway import Gateway
    from iron_serve.server.guards import Access
    from iron_serve.server.run import listen

    listener = listen(arguments.host, arguments.port)
    address, port = listener.getsockname()[:2]
    hosts = tuple(host.lower() for host in arguments.allow_host)
    if not ipaddress.ip_address(address).is_loopback:
        log.warning("Listening beyond this machine: anyone who can reach port %d can use the model", port)
        hosts = hosts or ("*",)
    access = Access(tuple(origin.lower().rstrip("/") for origin in arguments.allow_origin), hosts)

    with deployed(settings(arguments), access, arguments.replicas, arguments.ray) as replicas:
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # so that it, too, removes the replicas
        log.info("Serving at http://%s:%d/v1", f"[{address}]" if ":" in address else address, port)
        Gateway(access, replicas).run([listener])
