"""Put the layers together: from settings to a Service that is ready to answer."""

import logging
from concurrent.futures import ThreadPoolExecutor

import psutil

from iron_serve.chat.service import Service
from iron_serve.chat.tokenizer import Tokenizer
from iron_serve.devices import place_model
from iron_serve.engine.engine import Engine
from iron_serve.engine.kv import bytes_per_token
from iron_serve.settings import Settings
from iron_serve.weights.locate import names_of

log = logging.getLogger(__name__)

KV_SHARE_OF_MEMORY = 0.25


def load_service(settings: Settings) -> Service:
    with ThreadPoolExecutor(1) as background:
        tokenizers = []
        placed = place_model(
            settings, lambda w: tokenizers.append(background.submit(Tokenizer, w.tokenizer, w.text.controls))
        )
    weights, names = placed.weights, [*names_of(settings.model), *settings.aliases]
    kv_tokens = int(KV_SHARE_OF_MEMORY * psutil.virtual_memory().total) // bytes_per_token(weights.config)
    service = Service(names, Engine(placed.model, kv_tokens), tokenizers[-1].result(), weights.text)
    log.info("Loaded %s: %s; context %d", service.name, weights.summary(), service.context)
    log.info("Running on %s", placed.description)
    return service
