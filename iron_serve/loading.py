"""Put the layers together: from settings to a Service that is ready to answer."""

import logging
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from iron_serve.chat.service import Service
from iron_serve.chat.tokenizer import Tokenizer
from iron_serve.devices.placement import Placement, place_model
from iron_serve.devices.resident import Resident
from iron_serve.engine.assistant import Assistant, AssistantGuesser
from iron_serve.engine.drafting import Drafter, by_lookup
from iron_serve.engine.engine import Engine, Idling
from iron_serve.engine.kv import bytes_per_token
from iron_serve.engine.prefix_cache import PrefixCache
from iron_serve.errors import StartupError
from iron_serve.machine import SERVER_BYTES, total_memory
from iron_serve.media.files import TowerFiles
from iron_serve.media.towers import Towers
from iron_serve.operators.cpu import Device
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
    weights, config, model = placed.weights, placed.weights.config, Resident(placed, settings)
    files, cache_bytes = TowerFiles(placed.source, config.hidden), _cache_bytes(settings)
    towers = Towers(files, placed.device, settings.bits) if config.family == "gemma4" else None
    engine = Engine(
        model,
        kv_tokens=int(KV_SHARE_OF_MEMORY * total_memory()) // bytes_per_token(config),
        cache=PrefixCache(cache_bytes) if cache_bytes else None,
        drafter=_drafter(placed, model, settings),
        idling=_idling(settings.idle_unload, model, towers, placed.cpu) if settings.idle_unload else None,
        device=placed.description,
    )
    names = [*names_of(settings.model), *settings.aliases]
    service = Service(names, engine, tokenizers[-1].result(), weights.text, towers)
    log.info("Loaded %s: %s; context %d", service.name, weights.summary(), service.context)
    log.info("Running on %s", placed.description)
    needed = (weights.nbytes + SERVER_BYTES) / 2**30
    log.info("Memory: about %.1f GiB, and up to %.1f GiB for the prefix cache", needed, cache_bytes / 2**30)
    service.warm_up()
    return service


def _cache_bytes(settings: Settings) -> int:
    usual = min(DEFAULT_CACHE_BYTES, int(CACHE_SHARE_OF_MEMORY * total_memory()))
    return usual if settings.cache_size is None else settings.cache_size


def _drafter(placed: Placement, model: Resident, settings: Settings) -> Drafter | None:
    if settings.draft in ("lookup", "none"):
        return Drafter(by_lookup) if settings.draft == "lookup" else None
    if not model.checks_drafts:
        raise StartupError("--draft needs decode on the CPU: use --device cpu or hybrid")
    weights = load_assistant(locate(settings.draft), placed.weights, settings.bits)
    return Drafter(
        by_lookup, partial(AssistantGuesser, Assistant(weights, placed.cpu, model.context, model.final_states))
    )


def _idling(seconds: float, model: Resident, towers: Towers | None, cpu: Device) -> Idling:
    if towers is None:
        return Idling(seconds, model.unload, model.reload)

    def unload() -> None:
        towers.move_to(cpu)  # lets go of the NPU
        towers.unload()
        model.unload()

    return Idling(seconds, unload, reload=lambda: towers.move_to(model.reload().device))
