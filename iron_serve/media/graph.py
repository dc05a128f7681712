"""What the two towers' graphs share: buffers, clipped linear maps, and running in slices."""

import time
from collections.abc import Generator
from dataclasses import dataclass

import numpy as np

from iron_serve.kernels.activations import Activations, Scratch
from iron_serve.kernels.rows import UNBOUNDED, Bounds
from iron_serve.media.weights import TowerWeights
from iron_serve.operators.cpu import Device

Slices = Generator[None, None, None]
Encoding = Generator[None, None, np.ndarray]  # returns the soft tokens

EPSILON = 1e-6
# Other streams get a step between slices. Much shorter ones would leave an image little of the time.
SLICE_SECONDS = 0.1


@dataclass
class TowerGraph:
    """One encoding. It has its own buffers, so several can take turns."""

    device: Device
    weights: TowerWeights

    def __post_init__(self) -> None:
        self.ops = self.device.recording()
        self.scratch = Scratch()
        self._resumed = time.perf_counter()

    def run(self) -> Slices:
        """Run what has been recorded, and give way if this slice has had its time."""
        self.device.run(self.ops)
        self.ops = self.device.recording()
        if time.perf_counter() - self._resumed >= SLICE_SECONDS:
            yield
            self._resumed = time.perf_counter()

    def normalized(self, x: np.ndarray, norm: str) -> Activations:
        out = self.scratch("normalized", *x.shape)
        self.ops.normalize(x, self.weights.arrays[norm], EPSILON, out)
        return out

    def add(self, hidden: np.ndarray, update: np.ndarray, norm: str | None) -> None:
        self.ops.add(hidden, update, self.weights.arrays[norm] if norm else None, EPSILON)

    def linear(self, x: np.ndarray, *names: str) -> list[np.ndarray]:
        """Return x times each matrix, clipped before and after."""
        return [self._clip_output(out.floats, name) for name, out in zip(names, self._project(x, *names), strict=True)]

    def mlp(self, x: np.ndarray, function: str, gate: str, up: str | None, down: str) -> np.ndarray:
        """Return down(function(gate(x)) * up(x)). One pass over the wide rows does all their clipping."""
        if up is None:
            return self.activate(self._project(x, gate)[0], function, down, self._bounds(gate)[1])
        gates, values = self._project(x, gate, up)
        return self.activate(gates, function, down, self._bounds(gate)[1], values.floats, self._bounds(up)[1])

    def activate(
        self, x: Activations, function: str, then: str, bounds: Bounds = UNBOUNDED,
        values: np.ndarray | None = None, value_bounds: Bounds = UNBOUNDED,
    ) -> np.ndarray:  # fmt: skip
        """Return the clipped linear map `then` of function(x) * values."""
        self.ops.gate(x, values, function, (bounds, value_bounds, self._bounds(then)[0]))
        return self._clip_output(self.product(x, then).floats, then)

    def product(self, x: Activations, name: str) -> Activations:
        matrix = self.weights.matrices[name]
        out = self.scratch(name.rpartition(".")[2].removesuffix("_1"), len(x.floats), matrix.outputs)
        self.ops.project(x, matrix, out.floats)
        return out

    def embed(self, x: np.ndarray, projection: str) -> Encoding:
        """Return a tower's last states as the text model's embeddings."""
        normalized = Activations.empty(*x.shape)
        self.ops.normalize(x, np.ones(x.shape[1], np.float32), EPSILON, normalized)
        soft = self.product(normalized, projection).floats
        yield from self.run()
        return soft

    def _project(self, x: np.ndarray, *names: str) -> list[Activations]:
        clipped, held, outs = self.scratch("clipped", *x.shape), None, []
        for name in names:
            if (bounds := self._bounds(name)[0]) != held:  # in Google's weights, maps of one input share its bounds
                self.ops.clip(x, held := bounds, clipped)
            outs.append(self.product(clipped, name))
        return outs

    def _clip_output(self, out: np.ndarray, name: str) -> np.ndarray:
        self.ops.clip(out, self._bounds(name)[1], out)
        return out

    def _bounds(self, name: str) -> list[Bounds]:
        """Return those of the input, and of the output."""
        return [(least, most) for least, most in self.weights.arrays[f"{name}.bounds"].tolist()]
