"""Put the layers together: from settings to a Service that is ready to answer."""

import logging
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psutil

from iron_serve.chat.service import Service
from iron_serve.chat.tokenizer import Tokenizer
from iron_serve.devices import Placement, place_model
from iron_serve.engine.assistant import Assistant, AssistantGuesser
from iron_serve.engine.drafting import Drafter, by_lookup
from iron_serve.engine.engine import Engine
from iron_serve.engine.kv import bytes_per_token
from iron_serve.engine.prefix_cache import PrefixCache
from iron_serve.engine.runner import DraftChecker
from iron_serve.errors import StartupError
from iron_serve.media.files import TowerFiles
from iron_serve.media.towers import Towers
from iron_serve.settings import Settings
from iron_serve.weights.assistant import load_assistant
from iron_serve.weights.locate import locate, names_of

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
    files = TowerFiles(placed.source, weights.config.hidden) if weights.config.family == "gemma4" else None
    towers = Towers(files, placed.device, settings.bits)
    service = Service(names, start_engine(placed, settings), tokenizers[-1].result(), weights.text, towers)
    log.info("Loaded %s: %s; context %d", service.name, weights.summary(), service.context)
    log.info("Running on %s", placed.description)
    return service


def start_engine(placed: Placement, settings: Settings) -> Engine:
    memory, cache_bytes = psutil.virtual_memory().total, settings.cache_size
    if cache_bytes is None:
        cache_bytes = min(DEFAULT_CACHE_BYTES, int(CACHE_SHARE_OF_MEMORY * memory))
    kv_tokens = int(KV_SHARE_OF_MEMORY * memory) // bytes_per_token(placed.weights.config)
    cache = PrefixCache(cache_bytes) if cache_bytes else None
    return Engine(placed.model, kv_tokens, cache=cache, drafter=_drafter(placed, settings))


def _drafter(placed: Placement, settings: Settings) -> Drafter | None:
    if settings.draft in ("lookup", "none"):
        return Drafter(by_lookup) if settings.draft == "lookup" else None
    if not isinstance(placed.model, DraftChecker) or not placed.model.checks_drafts:
        raise StartupError("--draft needs decode on the CPU: use --device cpu or hybrid")
    weights = load_assistant(locate(settings.draft), placed.weights, settings.bits)
    assistant = Assistant(weights, placed.cpu, placed.model.context, placed.model.final_states)
    return Drafter(by_lookup, partial(AssistantGuesser, assistant))
