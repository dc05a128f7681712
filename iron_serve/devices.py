"""Find a model's weights, and put them on the device that will run them."""

from collections.abc import Callable
from dataclasses import dataclass

from iron_serve.engine.model import Model
from iron_serve.engine.runner import Runner, Span
from iron_serve.errors import StartupError
from iron_serve.kernels.startup import prepare_kernels
from iron_serve.operators.cpu import Device, default_threads
from iron_serve.settings import DEFAULT_CONTEXT, Settings
from iron_serve.weights.locate import locate
from iron_serve.weights.packed import Weights, load_weights


@dataclass(frozen=True)
class Placement:
    weights: Weights
    model: Runner
    cpu: Device
    description: str  # of the device, and why it was chosen


def place_model(settings: Settings, on_weights: Callable[[Weights], object]) -> Placement:
    """`on_weights` is called as early as it can be, so that other loading can go on beside the device's."""
    weights = load_weights(locate(settings.model), settings.bits)
    limit = weights.config.context
    if settings.context and settings.context > limit:
        raise StartupError(f"--context is {settings.context}, but this model's limit is {limit}")
    on_weights(weights)
    cpu = Device(prepare_kernels(), settings.threads or default_threads())
    model = Model(weights, cpu, settings.context or min(limit, DEFAULT_CONTEXT))
    model.forward([Span(model.new_kv(), 0, [0], 1)])  # loads the kernels, so that the first request does not
    return Placement(weights, model, cpu, f"the CPU: {cpu.isa.name} kernels, {cpu.pool.threads} threads")
