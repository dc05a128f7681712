"""Put the layers together: from a model's name to a Service that is ready to answer."""

import logging
from concurrent.futures import ThreadPoolExecutor

import psutil

from iron_serve.chat.service import Service
from iron_serve.chat.tokenizer import Tokenizer
from iron_serve.engine.engine import Engine
from iron_serve.engine.kv import bytes_per_token
from iron_serve.engine.model import Model, Span
from iron_serve.errors import StartupError
from iron_serve.kernels.startup import prepare_kernels
from iron_serve.operators.cpu import Device, default_threads
from iron_serve.weights.locate import locate, names_of
from iron_serve.weights.packed import load_weights

log = logging.getLogger(__name__)

DEFAULT_CONTEXT = 32768
KV_SHARE_OF_MEMORY = 0.25


def load_service(name: str, threads: int | None = None, context: int | None = None, bits: int = 8) -> Service:
    weights = load_weights(locate(name), bits)
    limit = weights.config.context
    if context and context > limit:
        raise StartupError(f"--context is {context}, but this model's limit is {limit}")
    with ThreadPoolExecutor(1) as background:
        tokenizer = background.submit(Tokenizer, weights.tokenizer, weights.text.controls)
        device = Device(prepare_kernels(), threads or default_threads())
        model = Model(weights, device, context or min(limit, DEFAULT_CONTEXT))
        model.forward([Span(model.new_kv(), 0, [0], 1)])  # loads the kernels, so that the first request does not
    kv_tokens = int(KV_SHARE_OF_MEMORY * psutil.virtual_memory().total) // bytes_per_token(weights.config)
    service = Service(names_of(name), Engine(model, kv_tokens), tokenizer.result(), weights.text)
    log.info("Loaded %s: %s; context %d", service.name, weights.summary(), model.context)
    log.info("Running on the CPU: %s kernels, %d threads", device.isa.name, device.pool.threads)
    return service
