"""Draws the ops of a random quantized ONNX graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from drawing import Drawing, Unfit, require
from onnx import TensorProto as T
from onnx import helper
from runners import Case, declare, make_model


class Generator(Drawing):
    def window(self, x: str) -> dict[str, Any]:
        n = self.rank(x) - 2
        require(n >= 1)
        kernel = [self.pick(1, 2, 3, 3) for _ in range(n)]
        attributes: dict[str, Any] = {"kernel_shape": kernel}
        if self.chance(0.4):
            attributes["strides"] = [self.pick(1, 2, 2, 3) for _ in range(n)]
        if self.chance(0.25):
            attributes["auto_pad"] = self.pick("SAME_UPPER", "SAME_LOWER", "VALID")
            require(all(np.less_equal(attributes.get("strides", 1), kernel)))  # No negative pads.
            return attributes
        if self.chance(0.7):
            attributes["pads"] = [self.random.randrange(k) for k in kernel * 2]
        if self.chance(0.25):
            attributes["dilations"] = [self.pick(1, 2) for _ in range(n)]
        return attributes

    def require_window_fits(self, x: str, attributes: dict[str, Any]) -> None:
        reach = (np.array(attributes["kernel_shape"]) - 1) * attributes.get("dilations", 1) + 1
        require(all((reach <= sample.shape[2:]).all() for sample in self.samples[x]))

    def conv(self, x: str) -> list[str]:
        attributes = self.window(x)
        require(self.fixed(x, 1))
        channels, kernel = self.shape(x)[1], attributes["kernel_shape"]
        group = self.pick(1, self.pick(*(g for g in range(1, channels + 1) if channels % g == 0)))
        count = group * self.pick(1, 2, 3, 4)
        if transposed := self.chance(0.3):
            w, scale = self.weights([channels, count // group, *kernel], 1)
            if "auto_pad" not in attributes and "strides" in attributes and self.chance(0.5):
                attributes["output_padding"] = [
                    self.random.randrange(stride) for stride in attributes["strides"]
                ]
        else:
            self.require_window_fits(x, attributes)
            w, scale = self.weights([count, channels // group, *kernel], 0)
        if self.chance(0.3):
            del attributes["kernel_shape"]
        bias = [self.bias(x, scale, count)] if self.chance(0.6) else []
        op = "ConvTranspose" if transposed else "Conv"
        return self.emit(op, [x, w, *bias], group=group, **attributes)

    def gemm(self, x: str) -> list[str]:
        require(self.rank(x) == 2)
        flip_x, flip_w, count = self.pick(0, 0, 1), self.pick(0, 1), self.pick(1, 3, 4, 8)
        depth = self.shape(x)[1 - flip_x]
        w, scale = self.weights([count, depth] if flip_w else [depth, count], 1 - flip_w)
        operands = [x, w]
        if self.chance(0.5):
            operands.append(self.bias(x, scale, count))
        elif self.chance(0.6):
            operands.append(self.operand(self.pick([], [1, count], [self.shape(x)[flip_x], 1])))
        alpha, beta = self.pick(1.0, 1.0, 0.5, -1.3), self.pick(1.0, 1.0, 0.0, -0.7)
        return self.emit("Gemm", operands, transA=flip_x, transB=flip_w, alpha=alpha, beta=beta)

    def matmul(self, x: str) -> list[str]:
        require(self.rank(x))
        shape, count = self.shape(x), self.pick(1, 2, 4, 5)
        form = self.pick("right", "right", "right", "batched", "vector", "left", "values")
        if form == "values":
            other = self.partner(x, lambda a, b: len(b) > 1 and a[-1] == b[-1])
            order = [*range(self.rank(other) - 2), self.rank(other) - 1, self.rank(other) - 2]
            return self.emit("MatMul", [x, self.op("Transpose", [other], perm=order)])
        if form == "left":
            return self.emit("MatMul", [self.weights([count, shape[-2:][0]], 0)[0], x])
        if form == "vector":
            return self.emit("MatMul", [x, self.weights([shape[-1]], None)[0]])
        batch = [self.pick(1, n) for n in shape[:-2] or (2,)] if form == "batched" else []
        w, scale = self.weights([*batch, shape[-1], count], len(batch) + 1)
        y = self.op("MatMul", [x, w])
        return self.emit("Add", [y, self.bias(x, scale, count)]) if self.chance(0.4) else [y]

    def pool(self, x: str) -> list[str]:
        attributes = self.window(x)
        self.require_window_fits(x, attributes)
        op = self.pick("MaxPool", "AveragePool")
        if self.chance(0.25):
            return self.emit("Global" + op, [x])
        if "auto_pad" not in attributes:
            attributes["ceil_mode"] = self.pick(0, 0, 1)
        if op == "AveragePool":
            attributes["count_include_pad"] = self.pick(0, 1)
        return self.emit(op, [x], **attributes)

    def partner(self, x: str, fits: Callable[[Sequence[int], Sequence[int]], bool]) -> str:
        found = [
            y
            for y in self.reals
            if all(fits(self.samples[x][i].shape, self.samples[y][i].shape) for i in range(2))
        ]
        require(found)
        return self.pick(*found)

    def operand(self, shape: Sequence[int]) -> str:
        if self.chance(0.4):
            return self.weights(shape, None)[0]
        return self.constant(self.numbers.normal(0, 1, shape) * (not self.chance(0.03)))

    def broadcast_shape(self, x: str) -> list[int]:
        shape = [self.pick(1, n) if self.fixed(x, i) else 1 for i, n in enumerate(self.shape(x))]
        if self.chance(0.1):
            return [self.pick(1, 2), *(self.pick(1, 3) if n == 1 else n for n in shape)]
        return shape[self.random.randint(0, len(shape)) :]

    def arithmetic(self, x: str) -> list[str]:
        op = self.pick("Add", "Add", "Add", "Sub", "Sub", "Mul", "Mul", "Div", "Min", "Max")
        if op == "Div":
            shape = self.broadcast_shape(x)
            divisor = self.numbers.uniform(0.3, 3, shape) * self.numbers.choice([-1, 1, 1], shape)
            return self.emit(op, [x, self.constant(divisor)])
        if self.chance(0.5):
            other = self.operand(self.broadcast_shape(x))
        else:
            other = self.partner(
                x,
                lambda a, b: all(
                    1 in p or p[0] == p[1] for p in zip(a[::-1], b[::-1], strict=False)
                ),
            )
        return self.emit(op, self.pick([x, other], [other, x]))

    def concat(self, x: str) -> list[str]:
        axis = self.axis(x)

        def fits(a: Sequence[int], b: Sequence[int]) -> bool:
            return len(a) == len(b) and list(np.delete(a, axis)) == list(np.delete(b, axis))

        parts = [x] + [self.partner(x, fits) for _ in range(self.pick(1, 1, 2))]
        if self.chance(0.15):
            parts.append(self.operand(self.shape(x)))
        self.random.shuffle(parts)
        return self.emit("Concat", parts, axis=axis)

    def pad(self, x: str) -> list[str]:
        mode = self.pick("constant", "constant", "constant", "edge", "reflect", "wrap")
        require(mode != "wrap" or self.opset >= 19)
        axes, pads = self.axes(x), np.zeros((2, self.rank(x)), int)
        pads[:, axes] = self.numbers.integers(-(mode == "constant"), 3, (2, len(axes)))
        require(all((np.abs(pads) < s.shape).all() or mode == "edge" for s in self.samples[x]))
        fill = self.constant(self.pick(0, 0.37, -9)) if self.chance(0.5) else ""
        if self.opset >= 18 and self.chance(0.4):
            operands = [x, self.ints(pads[:, axes].ravel()), fill, self.ints(axes)]
        else:
            operands = [x, self.ints(pads.ravel()), fill]
        return self.emit("Pad", operands, mode=mode)

    def resize(self, x: str) -> list[str]:
        require(self.rank(x) >= 3)
        attributes = {
            "mode": self.pick("nearest", "nearest", "linear", "linear", "cubic"),
            "nearest_mode": self.pick("round_prefer_floor", "round_prefer_ceil", "floor", "ceil"),
            "coordinate_transformation_mode": self.pick(
                "half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel"
            ),
        }
        empty = self.constant([], T.FLOAT) if self.opset < 13 else ""
        if self.chance(0.3):
            require(self.fixed(x, 0) and self.fixed(x, 1))
            sizes = [*self.shape(x)[:2], *(self.pick(1, 3, 4, 8) for _ in self.shape(x)[2:])]
            return self.emit("Resize", [x, empty, empty, self.ints(sizes)], **attributes)
        scales = [1, 1, *(self.pick(1, 2, 2, 0.5, 1.5) for _ in self.shape(x)[2:])]
        return self.emit("Resize", [x, empty, self.constant(scales, T.FLOAT)], **attributes)

    def reshape(self, x: str) -> list[str]:
        shape, axis = self.shape(x), self.axis(x)
        form = self.pick("constant", "constant", "computed", "flatten", "unsqueeze", "squeeze")
        if form == "flatten":
            return self.emit("Flatten", [x], axis=axis)
        if form in ("squeeze", "unsqueeze"):
            return [self.op_with_axes(form.capitalize(), x, [axis], since=13)]
        tail = self.pick([-1], [-1, shape[-1]], [shape[axis], -1], [2, -1], [-1, 2, shape[-1]])
        if form == "computed":
            batch = self.op("Gather", [self.op("Shape", [x]), self.ints([0])])
            return self.emit("Reshape", [x, self.op("Concat", [batch, self.ints(tail)], axis=0)])
        return self.emit("Reshape", [x, self.ints([0] * self.pick(0, 1, 1, 2) + tail)])

    def move(self, x: str) -> list[str]:
        rank, axis = self.rank(x), self.axis(x)
        size = min(sample.shape[axis] for sample in self.samples[x])
        op = self.pick(
            *("Transpose", "Slice", "Gather", "Split") * 3,
            *("Tile", "Expand", "DepthToSpace", "SpaceToDepth", "Identity"),
        )
        if op == "Transpose":
            order = {"perm": self.random.sample(range(rank), rank)} if self.chance(0.9) else {}
            return self.emit(op, [x], **order)
        if op == "Slice":
            axes = self.axes(x)
            forms = (0, 2**62, 2), (1, 99, 1), (0, -1, 1), (-1, -99, -1), (-2, 9, 1), (3, 0, -2)
            starts, ends, steps = zip(*(self.pick(*forms) for _ in axes), strict=True)
            return self.emit(op, [x, *map(self.ints, (starts, ends, axes, steps))])
        if op == "Gather":
            indices = self.numbers.integers(-size, size, self.pick([], [1], [3], [size], [2, 2]))
            return self.emit(op, [x, self.ints(indices)], axis=axis)
        if op == "Split":
            require(size > 1)
            if self.chance(0.5):
                halves = {"num_outputs": 2} if self.opset >= 18 else {}
                return self.emit(op, [x], 2, axis=axis, **halves)
            if self.opset >= 13:
                return self.emit(op, [x, self.ints([1, size - 1])], 2, axis=axis)
            return self.emit(op, [x], 2, axis=axis, split=[1, size - 1])
        if op == "Tile":
            return self.emit(op, [x, self.ints([self.pick(1, 1, 2) for _ in range(rank)])])
        if op == "Expand":
            return self.emit(op, [x, self.ints(self.broadcast_shape(x))])
        if op == "DepthToSpace":
            return self.emit(op, [x], blocksize=2, mode=self.pick("DCR", "CRD"))
        return self.emit(op, [x], **{"blocksize": 2} if op == "SpaceToDepth" else {})

    def reduce(self, x: str) -> list[str]:
        op = "Reduce" + self.pick("Mean", "Mean", "Sum", "Sum", "Max", "Min", "L2")
        if self.chance(0.08):
            return self.emit(op, [x], keepdims=self.pick(0, 1))
        since = 13 if op == "ReduceSum" else 18
        return [self.op_with_axes(op, x, self.axes(x), since, keepdims=self.pick(0, 1))]

    def activation(self, x: str) -> list[str]:
        op = self.pick(
            *("Relu", "Relu", "Relu", "Clip", "Clip", "LeakyRelu", "Sigmoid") * 2,
            *("PRelu", "Tanh", "HardSigmoid", "HardSwish", "Neg", "Abs", "Softmax"),
            "BatchNormalization",
        )
        if op == "Clip":
            limits = self.pick((0, 6), (-0.5, 0.7), (None, 0.3), (0.2, None), (-1, -0.1))
            return self.emit(op, [x, *("" if v is None else self.constant(v) for v in limits)])
        if op == "LeakyRelu":
            return self.emit(op, [x], alpha=self.pick(0.01, 0.2, -0.5, 1.5))
        if op == "PRelu":
            require(self.rank(x) > 1 and self.fixed(x, 1))
            return self.emit(op, [x, self.operand([self.shape(x)[1]] + [1] * (self.rank(x) - 2))])
        if op == "Softmax":
            return self.emit(op, [x], axis=self.axis(x))
        if op == "BatchNormalization":
            require(self.rank(x) > 1 and self.fixed(x, 1))
            ranges = (-1, 2), (-1, 1), (-1, 1), (0.2, 2)
            values = (self.numbers.uniform(*limits, self.shape(x)[1]) for limits in ranges)
            return self.emit(op, [x, *map(self.constant, values)])
        return self.emit(op, [x])

    def other(self, x: str) -> list[str]:
        op = self.pick("Where", "LayerNormalization", "Cast", "Sum", "Gelu", "SiLU")
        if op == "Where":
            shape = self.broadcast_shape(x)
            mask = self.constant(self.numbers.integers(0, 2, shape), T.BOOL)
            return self.emit(op, [mask, *self.random.sample([x, self.operand(shape)], 2)])
        if op == "LayerNormalization":
            require(self.rank(x) and self.shape(x)[-1] > 2)
            gain, shift = (self.operand(self.shape(x)[-1:]) for _ in range(2))
            return self.emit(op, [x, gain, shift], epsilon=0.01)
        if op == "Cast":
            return self.emit(op, [x], to=T.FLOAT16 if self.real is np.float16 else T.FLOAT)
        if op == "Sum":
            return self.emit(op, [x, self.partner(x, lambda a, b: a == b), self.operand([])])
        if op == "SiLU":
            return self.emit("Mul", [x, self.op("Sigmoid", [x])])
        return self.emit(op, [x])

    def add_input(self) -> None:
        rank = self.pick(2, 3, 3, 4, 4, 4, 4, 5)
        first = [self.pick(1, 2), self.pick(1, 2, 3, 4, 4, 6, 8)]
        first += [self.random.randint(3, 9 - rank + 2) for _ in range(rank - 2)]
        second: list[int] = list(first)
        declared: list[int | str] = list(first)
        if self.dynamic:
            for axis in self.pick([0], [0], [0, *range(2, rank)], [rank - 1]):
                second[axis], declared[axis] = first[axis] + self.pick(1, 2), f"d{axis}"
        element = helper.np_dtype_to_tensor_dtype(np.dtype(self.real))
        for name in ("x", "z")[: self.pick(1, 1, 2)]:
            mean = self.pick(0, 0, 1)
            self.inputs.append(helper.make_tensor_value_info(name, element, declared))
            self.samples[name] = [
                self.numbers.normal(mean, 1, shape).astype(self.real) for shape in (first, second)
            ]
            if self.real is np.float32 and self.chance(0.08):
                first_node = len(self.nodes)
                y = self.op("DequantizeLinear", self.emit("DynamicQuantizeLinear", [name], 3))
                self.evaluate(first_node, [y])
                self.reals.append(y)
            else:
                self.reals.append(self.quantize(name))

    def add_op(self) -> bool:
        makers = [self.conv] * 4 + [self.arithmetic, self.activation, self.move] * 3
        makers += [self.matmul, self.gemm, self.pool, self.concat, self.reshape] * 2
        makers += [self.pad, self.resize, self.reduce, self.other]
        x = self.reals[-1] if self.chance(0.7) else self.pick(*self.reals)
        first = len(self.nodes)
        try:
            results = self.pick(*makers)(x)
            self.evaluate(first, results)
            if self.chance(self.eagerness):
                extra = results[:1] if self.chance(0.15) else []  # Also used before its quantizer.
                results = extra + [self.quantize(y, like=x) for y in results]
        except Unfit:
            del self.nodes[first:]
            return False
        self.reals += results
        return True

    def case(self) -> Case:
        self.add_input()
        wanted = self.random.randint(5, 15)
        for _ in range(200):
            wanted -= self.add_op()
            if not wanted:
                break
        used = {name for node in self.nodes for name in node.input}
        made = [name for node in self.nodes for name in node.output if name in self.samples]
        outputs = [name for name in made if name not in used or self.chance(0.04)]
        graph = helper.make_graph(
            self.nodes,
            "random",
            self.inputs,
            [declare(name, self.samples[name], self.dynamic) for name in outputs],
            [tensor for name, tensor in self.constants.items() if name in used],
        )
        feeds = [{x.name: self.samples[x.name][i] for x in self.inputs} for i in range(2)]
        return Case(make_model(graph, self.opset), feeds)
