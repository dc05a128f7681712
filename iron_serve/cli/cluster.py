"""Serve from several replicas on Ray Serve, behind one address."""

import argparse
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

    listener, access, url = serve.open_port(arguments)
    with deployed(settings(arguments), access, arguments.replicas, arguments.ray) as replicas:
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # so that it, too, removes the replicas
        log.info("Serving at %s/v1", url)
        Gateway(access, replicas).run([listener])
