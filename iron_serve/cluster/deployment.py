"""Start or join Ray, and keep the replicas deployed on it for a while."""

import logging
import os
import re
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from iron_serve.engine.engine import MOST_SEQUENCES
from iron_serve.errors import StartupError
from iron_serve.machine import default_threads
from iron_serve.server.access import Access
from iron_serve.settings import Settings

APPLICATION = "iron-serve"
ROUTER = "ray.serve.experimental.consistent_hash_router.ConsistentHashRouter"
OBJECT_STORE_BYTES = 2**29  # it holds only requests in flight, but Ray would take 30% of the memory


def configure_ray(local: bool) -> None:
    """Call this before Ray is imported, which is when it reads these."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    os.environ.setdefault("RAY_DEDUP_LOGS", "0")  # or it would merge the replicas' log lines
    os.environ.setdefault("RAY_AUTH_MODE", "token")  # or whoever reaches one of its ports can run code
    if local:
        os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex(32)
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # on Linux too, this makes loopback the node's address


@contextmanager
def deployed(settings: Settings, access: Access, count: int | None, address: str | None) -> Iterator[Any]:
    """Yield a handle to `count` replicas: at most one on each machine of the cluster at `address`, or all here."""
    import ray
    from ray import serve

    from iron_serve.cluster.replica import Replica

    logging.getLogger("ray.serve").setLevel(logging.WARNING)
    with ExitStack() as stack:
        stack.callback(ray.shutdown)
        machines = _connect(address)
        count = count or (machines if address else 2)
        if address and count > machines:
            raise StartupError(f"--replicas is {count}, but the cluster has machines for only {machines}")
        if not address:
            settings = replace(settings, threads=settings.threads or max(1, default_threads() // count))
        replicas = serve.deployment(
            Replica,
            num_replicas=count,
            max_ongoing_requests=MOST_SEQUENCES,
            max_queued_requests=MOST_SEQUENCES,
            ray_actor_options={"num_cpus": 0},
            request_router_config=serve.config.RequestRouterConfig(request_router_class=ROUTER),
            logging_config={"log_level": "WARNING", "enable_access_log": False},
            max_constructor_retry_count=2,
            **({"max_replicas_per_node": 1} if address else {}),
        )
        serve.start(proxy_location="Disabled", logging_config={"log_level": "WARNING"})
        if address:
            stack.callback(serve.delete, APPLICATION)
        try:
            handle = serve.run(replicas.bind(settings, access), name=APPLICATION, route_prefix=None)
        except RuntimeError as error:
            # Ray keeps a replica's traceback only as text.
            [status] = serve.status().applications[APPLICATION].deployments.values()
            causes = re.findall(r"StartupError: (.+)", status.message) or ["(see Ray's log above)"]
            raise StartupError(f"a replica could not start {causes[-1]}") from error
        yield handle


def _connect(address: str | None) -> int:
    """Return how many machines there are."""
    import ray

    local = {"include_dashboard": False, "object_store_memory": OBJECT_STORE_BYTES}
    try:
        ray.init(address or "local", logging_level="WARNING", **({} if address else local))
    except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
        raise StartupError(f"cannot {f'join Ray at {address}' if address else 'start Ray'}: {error}") from error
    return sum(node["Alive"] for node in ray.nodes())
