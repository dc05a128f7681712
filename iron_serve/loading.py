"""Put the layers together: from settings to a Service that is ready to answer."""

import logging
from concurrent.futures import ThreadPoolExecutor

import psutil

from iron_serve.chat.service import Service
from iron_serve.chat.tokenizer import Tokenizer
from iron_serve.devices import Placement, place_model
from iron_serve.engine.drafting import Drafter, by_lookup
from iron_serve.engine.engine import Engine
from iron_serve.engine.kv import bytes_per_token
from iron_serve.engine.prefix_cache import PrefixCache
from iron_serve.settings import Settings
from iron_serve.weights.locate import names_of

log = logging.getLogger(__name__)

KV_SHARE_OF_MEMORY = 1 / 4
CACHE_SHARE_OF_MEMORY, DEFAULT_CACHE_BYTES = 1 / 8, 2 * 2**30


def load_service(settings: Settings) -> Service:
    with ThreadPoolExecutor(1) as background:
        tokenizers = []
        placed = place_model(
            settings, lambda w: tokenizers.append(background.submit(Tokenizer, w.tokenizer, w.text.controls))
        )
    weights, names = placed.weights, [*names_of(settings.model), *settings.aliases]
    service = Service(names, start_engine(placed, settings), tokenizers[-1].result(), weights.text)
    log.info("Loaded %s: %s; context %d", service.name, weights.summary(), service.context)
    log.info("Running on %s", placed.description)
    return service


def start_engine(placed: Placement, settings: Settings) -> Engine:
    memory, cache_bytes = psutil.virtual_memory().total, settings.cache_size
    if cache_bytes is None:
        cache_bytes = min(DEFAULT_CACHE_BYTES, int(CACHE_SHARE_OF_MEMORY * memory))
    kv_tokens = int(KV_SHARE_OF_MEMORY * memory) // bytes_per_token(placed.weights.config)
    cache = PrefixCache(cache_bytes) if cache_bytes else None
    return Engine(placed.model, kv_tokens, cache=cache, drafter=_drafter(placed, settings.draft))


def _drafter(placed: Placement, draft: str) -> Drafter | None:
    return None if draft == "none" else Drafter(by_lookup)
