"""A random ONNX graph under construction, with its quantizers and weights."""

from __future__ import annotations

import random
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto as T
from onnx import helper, numpy_helper
from runners import Array, declare, make_model, ort_runner

OPSETS = (11, 12, 13, 13, 14, 17, 18, 19, 20, 21, 21, 21, 22, 23, 24, 25, 26)
CODES = {
    T.UINT8: (0, 255),
    T.INT8: (-128, 127),
    T.UINT16: (0, 65535),
    T.INT16: (-32768, 32767),
    T.UINT4: (0, 15),
    T.INT4: (-8, 7),
}
MAX_ELEMENTS = 4000


class Unfit(Exception):
    """The op that was drawn does not suit its operands."""


def require(condition: object) -> None:
    if not condition:
        raise Unfit


class Drawing:
    """Grows a graph op by op, running each op so that scales can be fitted to real values."""

    def __init__(self, seed: int) -> None:
        self.random = random.Random(seed)
        self.numbers = np.random.default_rng(seed)
        self.opset = self.pick(*OPSETS)
        self.real = np.float16 if self.opset >= 19 and self.chance(0.12) else np.float32
        self.dynamic = self.chance(0.4)
        self.seven_bits = self.chance(0.7)  # Such weights cannot saturate AVX2 kernels.
        self.exotic = self.chance(0.45)  # Allows grids that few quantization tools write.
        self.eagerness = self.pick(0.3, 0.6, 0.9)  # The share of results that are quantized.
        self.usual_type = self.pick(T.UINT8, T.INT8)
        self.nodes: list[onnx.NodeProto] = []
        self.inputs: list[onnx.ValueInfoProto] = []
        self.constants: dict[str, onnx.TensorProto] = {}
        self.samples: dict[str, list[Array]] = {}
        self.grids: dict[str, tuple[list[str], dict[str, int]]] = {}  # Of dequantized values.
        self.reals: list[str] = []
        self.names = 0

    def pick(self, *options: Any) -> Any:
        return self.random.choice(options)

    def chance(self, probability: float) -> bool:
        return self.random.random() < probability

    def fresh(self, stem: str) -> str:
        self.names += 1
        return f"{stem}{self.names}"

    def shape(self, x: str) -> tuple[int, ...]:
        return self.samples[x][0].shape

    def rank(self, x: str) -> int:
        return len(self.shape(x))

    def fixed(self, x: str, axis: int) -> bool:
        return len({sample.shape[axis] for sample in self.samples[x]}) == 1

    def axis(self, x: str) -> int:
        require(self.rank(x))
        return self.random.randrange(-self.rank(x), self.rank(x))

    def axes(self, x: str) -> list[int]:
        require(self.rank(x))
        count = min(self.rank(x), self.pick(1, 1, 2, 3))
        chosen = self.random.sample(range(self.rank(x)), count)
        return [axis - self.pick(0, self.rank(x)) for axis in chosen]

    def constant(self, values: Any, element: int | None = None) -> str:
        dtype = helper.tensor_dtype_to_np_dtype(element) if element else self.real
        name = self.fresh("c")
        self.constants[name] = numpy_helper.from_array(np.asarray(values).astype(dtype), name)
        return name

    def ints(self, values: Any) -> str:
        return self.constant(values, T.INT64)

    def emit(self, op: str, inputs: Sequence[str], count: int = 1, **attributes: Any) -> list[str]:
        outputs = [self.fresh(op.lower()[:6]) for _ in range(count)]
        self.nodes.append(helper.make_node(op, inputs, outputs, "n_" + outputs[0], **attributes))
        return outputs

    def op(self, op: str, inputs: Sequence[str], **attributes: Any) -> str:
        return self.emit(op, inputs, **attributes)[0]

    def op_with_axes(self, op: str, x: str, axes: list[int], since: int, **attributes: Any) -> str:
        if self.opset >= since:
            return self.op(op, [x, self.ints(axes)], **attributes)
        return self.op(op, [x], axes=axes, **attributes)

    def evaluate(self, first: int, names: list[str]) -> None:
        """Runs the nodes from `first` on, and records the samples of `names`."""
        nodes = self.nodes[first:]
        used = dict.fromkeys(name for node in nodes for name in node.input)
        fed = [name for name in used if name in self.samples]
        graph = helper.make_graph(
            nodes,
            "step",
            [declare(name, self.samples[name], self.dynamic) for name in fed],
            [onnx.ValueInfoProto(name=name) for name in names],
            [self.constants[name] for name in used if name in self.constants],
        )
        try:
            run = ort_runner(make_model(graph, self.opset).SerializeToString())
            results = [run({name: self.samples[name][i] for name in fed}) for i in range(2)]
        except Exception as error:
            raise Unfit from error
        for value in (value for result in results for value in result):
            require(0 < value.size <= MAX_ELEMENTS and np.abs(value).max() < 1e3)
        for name, *samples in zip(names, *results, strict=True):
            require(samples[0].ndim == samples[1].ndim <= 5)
            self.samples[name] = samples

    def code_type(self, usual: int) -> int:
        if self.opset >= 21 and self.chance(0.2):
            wide = [] if self.real is np.float16 else [T.UINT16, T.INT16]
            return self.pick(T.UINT4, T.INT4, *wide)
        return usual if self.chance(0.8) else self.pick(T.UINT8, T.INT8)

    def fit_grid(self, x: str) -> tuple[list[str], dict[str, int]]:
        element = self.code_type(self.usual_type)
        low, high = CODES[element]
        shape: tuple[int, ...] = ()
        attributes = {}
        if self.exotic and self.opset >= 13 and self.rank(x) and self.chance(0.25):
            axis = self.axis(x)
            if self.fixed(x, axis) and self.shape(x)[axis] > 1:
                shape, attributes = (self.shape(x)[axis],), {"axis": axis}
        least = min(0.0, *(float(sample.min()) for sample in self.samples[x]))
        most = max(0.05, *(float(sample.max()) for sample in self.samples[x]))
        scale = (most - least) / (high - low) * self.numbers.uniform(0.7, 1.3, shape)
        zero = np.clip(np.round(low - least / scale), low, high)
        if self.chance(0.25):
            zero = np.full(shape, self.pick(0, 0, low, (low + high + 1) // 2))
        if self.chance(0.06):
            scale = 2.0 ** np.round(np.log2(scale))
        if self.exotic and self.chance(0.04):
            scale, zero = -scale, low + high - zero
        if element == T.UINT8 and not zero.any() and self.chance(0.5):
            return [self.constant(scale)], attributes
        return [self.constant(scale), self.constant(zero, element)], attributes

    def quantize(self, x: str, like: str = "") -> str:
        """Fake-quantizes x, now and then on the grid of `like`, as tools do after a MaxPool."""
        first = len(self.nodes)
        reuse = like in self.grids and self.chance(0.3)
        grid, attributes = self.grids[like] if reuse else self.fit_grid(x)
        codes = self.op("QuantizeLinear", [x, *grid], **attributes)
        element = self.constants[grid[1]].data_type if len(grid) > 1 else T.UINT8
        byte = element in (T.UINT8, T.INT8)
        if byte and self.opset >= 12 and self.chance(0.08):
            low, high = CODES[element]
            limits = self.pick((low + 1, high), (0, 15), (low, high - 1), (low // 16, 7))
            codes = self.op("Clip", [codes, *(self.constant(v, element) for v in limits)])
        if self.chance(0.03):
            grid = [self.constant(numpy_helper.to_array(self.constants[grid[0]]) * 1.5), *grid[1:]]
        y = self.op("DequantizeLinear", [codes, *grid], **attributes)
        self.evaluate(first, [y, codes] if byte else [y])
        self.grids[y] = grid, attributes
        return y

    def weights(self, shape: Sequence[int], channel_axis: int | None) -> tuple[str, Array]:
        """Returns dequantized weights, and their scale."""
        element = self.code_type(T.INT8)
        low, high = CODES[element]
        if self.seven_bits and high - low == 255:
            low, high = low + 64, high - 64
        grid_shape: list[int] = []
        attributes = {}
        per_axis = self.exotic or channel_axis is not None
        if self.opset >= 13 and shape and per_axis and self.chance(0.55):
            axis = channel_axis
            if axis is None or (self.exotic and self.chance(0.3)):
                axis = self.random.randrange(len(shape))
            grid_shape, attributes = [shape[axis]], {"axis": axis - self.pick(0, len(shape))}
            if self.exotic and self.opset >= 21 and len(shape) > 1 and self.chance(0.4):
                axis, block = self.random.randrange(len(shape)), self.pick(2, 3, 4)
                grid_shape = [-(-n // block) if i == axis else n for i, n in enumerate(shape)]
                attributes = {"axis": axis, "block_size": block}
        scale = self.numbers.uniform(0.5, 2, grid_shape) / (high - low)
        if self.exotic and self.chance(0.1):
            scale = scale * self.numbers.choice([-1, 1], grid_shape)
        zero = np.full(grid_shape, (low + high + 1) // 2)
        if self.chance(0.3):
            zero = zero + self.numbers.integers(-3, 4, self.pick([], grid_shape))
        grid = [self.constant(scale), self.constant(zero, element)]
        if "block_size" not in attributes and self.chance(0.25):
            reals = self.constant(self.numbers.uniform(-0.24, 0.24, shape))
            codes = self.op("QuantizeLinear", [reals, *grid], **attributes)
        else:
            codes = self.constant(self.numbers.integers(low, high + 1, shape), element)
        if not zero.any() and self.chance(0.3):
            grid.pop()
        return self.op("DequantizeLinear", [codes, *grid], **attributes), scale

    def bias(self, x: str, weight_scale: Array, count: int) -> str:
        reals = self.numbers.normal(0, 0.5, count)
        on_grid = x in self.grids and not self.grids[x][1] and weight_scale.shape in ((), (count,))
        if not on_grid or self.real is np.float16 or self.chance(0.4):
            return self.constant(reals)
        scale = numpy_helper.to_array(self.constants[self.grids[x][0][0]])
        scale = scale * weight_scale.astype(np.float32)
        codes = np.clip(np.round(reals / scale), -(2**30), 2**30)
        attributes = {"axis": 0} if scale.ndim else {}
        operands = [self.constant(codes, T.INT32), self.constant(scale)]
        return self.op("DequantizeLinear", operands, **attributes)
