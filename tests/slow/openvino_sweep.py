"""Runs each IR layer over its attributes' values, beside OpenVINO's CPU and reference kernels.

usage: openvino_sweep.py LOWBIT [REGULAR EXPRESSION]
"""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import openvino as ov
import sweep
from openvino.utils.node_factory import NodeFactory
from sweep import Case, data, describe, grid, ints

F16, F32, U8, I8, I32, I64 = np.float16, np.float32, np.uint8, np.int8, np.int32, np.int64
OPS = ov.opset13
DISPUTED = {
    "Convert .*int32.*f16": "OpenVINO's kernels round integers to half floats in several ways",
    "Convert .*300.*'[ui][48]'|Power .* int": "the result is out of range, and so undefined",
    "Convert .*f8e5m2": "ONNX Runtime gives NaN for what rounds to just past the largest f8e5m2",
    "Convert .*f4e2m1": "ONNX Runtime has no Cast to f4e2m1",
    "Reduce(Mean|Max) .*2, 0": "nothing is reduced, and so the result is undefined",
    "SquaredDifference .*int8": "OpenVINO gives negative squares",
    "Unsqueeze .*-3": "one axis under two numbers has no place in the result",
}
PADDINGS: list[dict[str, Any]] = [
    {"auto_pad": "explicit", "pads_begin": [0], "pads_end": [0]},
    {"auto_pad": "explicit", "pads_begin": [1], "pads_end": [2]},
    *grid(auto_pad=["same_upper", "same_lower", "valid"], pads_begin=[[1]], pads_end=[[0]]),
]


def layer(kind: str, opset: int, *inputs: Any, **attributes: Any) -> Iterator[Case]:
    """Nothing if OpenVINO rejects it. The first operand is an input, and the others constants."""
    x = OPS.parameter(inputs[0].shape, inputs[0].dtype, name="x")
    operands = [x, *(OPS.constant(np.asarray(value)) for value in inputs[1:])]
    try:
        node = NodeFactory(f"opset{opset}").create(kind, operands, attributes)
    except RuntimeError:
        return
    results = node.outputs()
    if kind == "Convert":
        results = OPS.convert(node, F32).outputs()
    for index, result in enumerate(results):
        result.set_names({f"y{index}"})

    def save(folder: Path) -> Path:
        ov.save_model(ov.Model(results, [x]), path := folder / "model.xml", compress_to_fp16=False)
        return path

    label = f"{kind} {opset} {' '.join(describe(value) for value in inputs)} {attributes}"
    yield Case(label, save, {"x": np.asarray(inputs[0])})


def elementwise() -> Iterator[Case]:
    edges = F32([0, 0.5, -0.5, 1.5, 2.5, -2.5, 30, -30, 100, -100])
    kinds = "Abs Sign Floor Ceiling Erf HSwish HSigmoid SoftPlus Mish Swish Sigmoid"
    for kind in kinds.split():
        yield from layer(kind, 13, edges)
    for kind in ("Sqrt", "Exp", "Log", "Erf", "Tanh", "Sigmoid", "Sin", "Cos"):
        yield from layer(kind, 13, I32([1, 2, 3, 7, 8]))
    for mode in ("half_to_even", "half_away_from_zero"):
        yield from layer("Round", 13, edges, mode=mode)
    for mode in ("erf", "tanh"):
        yield from layer("Gelu", 13, edges, approximation_mode=mode)
    yield from layer("Elu", 13, edges, alpha=-1.5)
    yield from layer("Swish", 13, edges, F32(0.3))
    yield from layer("HardSigmoid", 13, edges, F32(0.3), F32(0.4))
    for dtype in (F32, I32, I8):
        a, b = dtype([7, -7, 7, -7, 0, 5]), dtype([2, 2, -2, -2, -3, 3])
        for kind in ("Mod", "FloorMod", "SquaredDifference", "NotEqual", "Power"):
            yield from layer(kind, 13, a, b, auto_broadcast="numpy")
        for floors in (False, True):
            yield from layer("Divide", 13, a, b, auto_broadcast="numpy", m_pythondiv=floors)
        yield from layer("Clamp", 13, a, min=-2.5, max=5.5)
    for x in ((3,), (2, 3), (3, 3, 3), (2, 2, 3)):
        for slope in ((1,), (3,), (3, 1)):
            yield from layer("PRelu", 13, data(*x), data(*slope))


def conversions() -> Iterator[Case]:
    wide = F32([0, 0.7, -2.6, 1.0626, 91.9811, 449, 470, 500, -1e3, 6e4, 62000, 1e5, -np.inf, 1e-3])
    for to in ("f16", "bf16", "f8e4m3", "f8e5m2", "f4e2m1", "boolean"):
        for x in (wide, F16(wide), F32([1.1251, 1.2501, 0.2501]), I32([3, 500, 70000])):
            yield from layer("Convert", 13, x, destination_type=to)
    for to in ("u8", "i8", "i32", "u4", "i4", "f8e8m0"):
        for x in (F32([0.7, 1.5, 2.5, 3, 6.9]), F32([-2.6, 300, -300]), I32([-3, 9, 300])):
            yield from layer("Convert", 13, x, destination_type=to)
    for to in ("f8e4m3", "f8e5m2"):
        for real in (F32, F16):
            for x in (wide, data(4000, low=-300, high=300), data(4000, low=-0.03, high=0.03)):
                for operands in ([real(1)], [real(1.7), real(0.3)]):
                    yield from layer("FakeConvert", 13, real(x), *operands, destination_type=to)
    for levels in (2, 5, 256):
        for limits in ((-2, 2, -2, 2), (2, -2, 0, 1), (1, 1, -1, 1), (0, 4, 4, 0)):
            x = F32([-3, -2, -1.5, -0.5, 0, 0.5, 1, 1.5, 2, 2.5, 5])
            yield from layer("FakeQuantize", 13, x, *map(F32, limits), levels=levels)


def windows() -> Iterator[Case]:
    x = data(1, 2, 8)
    for padding in PADDINGS:
        for window in grid(strides=[[1], [2], [4]], dilations=[[1], [2]]):
            window |= padding
            yield from layer("Convolution", 1, x, data(2, 2, 3), **window)
            for extents in ([], [ints(14)], [ints(17)]):
                for more in grid(output_padding=[[0], [1]]):
                    operands = (x, data(2, 1, 3), *extents)
                    yield from layer("ConvolutionBackpropData", 1, *operands, **window, **more)
            for rounding in grid(kernel=[[3]], rounding_type=["floor", "ceil", "ceil_torch"]):
                yield from layer("MaxPool", 14, x, **window, **rounding)
                for exclude in (False, True):
                    rounding["exclude-pad"] = exclude
                    yield from layer("AvgPool", 16, x, **window, **rounding)
        window = {
            "strides": [2],
            "dilations": [4],
            "kernel": [2],
            "rounding_type": "floor",
            **padding,
        }
        for exclude in (False, True):
            yield from layer("AvgPool", 16, x, **window, **{"exclude-pad": exclude})
    for flags in grid(transpose_a=[False, True], transpose_b=[False, True]):
        for a, b in (((3,), (3, 3)), ((2, 3, 3), (3,)), ((3, 3), (2, 3, 3))):
            yield from layer("MatMul", 1, data(*a), data(*b), **flags)
    for mask in ([], [data(2, 3)], [data(2, 3) > -2], [F32(0)], [data(2, 3), F32(0.3)]):
        for causal in (False, True):
            operands = (data(1, 2, 4), data(1, 3, 4), data(1, 3, 4), *mask)
            yield from layer("ScaledDotProductAttention", 13, *operands, causal=causal)


def interpolations() -> Iterator[Case]:
    x = data(1, 1, 1, 5)
    nearest = ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil", "simple"]
    modes = [
        *grid(mode=["nearest"], nearest_mode=nearest),
        *grid(mode=["linear", "linear_onnx", "cubic"]),
    ]
    mappings = "half_pixel pytorch_half_pixel asymmetric tf_half_pixel_for_nn align_corners"
    for mapping in mappings.split():
        for mode in modes:
            for amount in (
                F32([0.3]),
                F32([0.5]),
                F32([1.1]),
                F32([1.7]),
                ints(1),
                ints(3),
                ints(9),
            ):
                attributes = {
                    "coordinate_transformation_mode": mapping,
                    "shape_calculation_mode": "scales" if amount.dtype == F32 else "sizes",
                    **mode,
                }
                yield from layer("Interpolate", 11, x, amount, ints(3), **attributes)
    for mode in ("nearest", "linear", "linear_onnx"):
        attributes = {"mode": mode, "shape_calculation_mode": "sizes"}
        yield from layer("Interpolate", 11, U8(x * 30 + 128), ints(9), ints(3), **attributes)


def statistics() -> Iterator[Case]:
    for kind in ("Sum", "Mean", "Max", "Min", "Prod", "L1", "L2"):
        for axes in (ints(), ints(-1, 0), ints(1, 1), I64(1)):
            yield from layer(f"Reduce{kind}", 13, data(2, 3, 2), axes, keep_dims=False)
        for x in (data(2, 0), data(4, 5, dtype=I32, low=-9)):
            yield from layer(f"Reduce{kind}", 13, x, ints(1), keep_dims=True)
    for axes in (ints(), ints(1), ints(-1, 0), ints(1, 1)):
        for mode in grid(
            eps_mode=["inside_sqrt", "outside_sqrt"], normalize_variance=[False, True]
        ):
            yield from layer("MVN", 6, data(2, 3, 2), axes, eps=0.5, **mode)
        for mode in grid(eps_mode=["add", "max"]):
            yield from layer("NormalizeL2", 1, data(2, 3, 2), axes, eps=9.0, **mode)
    for across in (False, True):
        flags = {"across_channels": across, "normalize_variance": True}
        yield from layer("MVN", 2, data(2, 3, 2, 2), eps=0.5, **flags)
    yield from layer("GRN", 1, data(2, 3, 2, 2), bias=0.5)
    yield from layer("BatchNormInference", 5, data(2, 3), *[data(3, low=1)] * 4, epsilon=0.5)
    for axis in (0, -1):
        yield from layer("Softmax", 8, data(2, 3), axis=axis)
        yield from layer("LogSoftmax", 5, data(2, 3), axis=axis)
        for mode in ("max", "min"):
            x = F32([[1, 1, 0], [1, 0, 0]])
            yield from layer("TopK", 11, x, I64(1), axis=axis, mode=mode, sort="value")


def movements() -> Iterator[Case]:
    x = data(2, 3, 4)
    for mode in ("constant", "edge", "reflect", "symmetric"):
        for begin, end in ((1, 2), (-1, 2), (2, -2), (4, -4), (-4, 3), (-1, -1), (-6, 3), (2, -5)):
            yield from layer("Pad", 12, data(1, 5), ints(0, begin), ints(0, end), pad_mode=mode)
    for start, end in ((1, 3), (-1, -9), (9, 0), (-9, 9), (2, 2), (-9, -20), (3, 2**63 - 1)):
        for step in (1, 2, -1, -3):
            operands = (data(5), ints(start), ints(end), ints(step))
            yield from layer("Slice", 8, *operands)
            yield from layer("StridedSlice", 1, *operands, begin_mask=[0], end_mask=[0])
    for masks in grid(
        begin_mask=[[0, 0], [1]],
        end_mask=[[0, 1]],
        new_axis_mask=[[], [1, 0]],
        shrink_axis_mask=[[], [1, 0], [0, 1]],
        ellipsis_mask=[[], [1, 0], [0, 1]],
    ):
        yield from layer("StridedSlice", 1, x, ints(1, -1), ints(2, 0), ints(1, -1), **masks)
    for shape in ((), (1,), (1, 3, 1)):
        for axes in (ints(), ints(0), ints(-1), ints(0, 0), ints(0, -3), ints(1), I64(0)):
            yield from layer("Squeeze", 1, data(*shape), axes)
            yield from layer("Unsqueeze", 1, data(*shape), axes)
    yield from layer("Reshape", 1, x, ints(0, -1), special_zero=True)
    yield from layer("Reshape", 1, data(0, 3), ints(0, -1), special_zero=True)
    yield from layer("Reshape", 1, data(0, 3), ints(-1, 0), special_zero=False)
    yield from layer("Reshape", 1, data(1), I64(1), special_zero=False)
    yield from layer("Transpose", 1, x, ints())
    for attributes in grid(block_size=[2], mode=["blocks_first", "depth_first"]):
        for shape in ((1, 8, 2), (1, 8, 2, 4), (1, 8, 2, 2, 2)):
            yield from layer("DepthToSpace", 1, data(*shape), **attributes)
            yield from layer("SpaceToDepth", 1, data(*shape), **attributes)
    yield from layer("SpaceToBatch", 2, x, ints(1, 2, 3), ints(0, 1, 0), ints(0, 0, 2))
    yield from layer("BatchToSpace", 2, data(6, 2, 2), ints(1, 2, 3), ints(0, 1, 0), ints(0, 0, 2))
    yield from layer("ShuffleChannels", 3, x, axis=-1, group=2)
    for axes in (ints(), ints(0, 2), ints(1, 1)):
        yield from layer("Reverse", 1, x, axes, mode="index")
    for repeats in (ints(2), ints(2, 1, 1, 2), ints(0, 1, 1), ints(-1, 1, 1)):
        yield from layer("Tile", 1, x, repeats)
    for mode in ("numpy", "bidirectional"):
        for shape in (ints(2, 3, 2), ints(1, 2), ints(3, 0)):
            yield from layer("Broadcast", 3, data(3, 1), shape, mode=mode)
    yield from layer("VariadicSplit", 1, x, I64(-1), ints(0, -1, 1))
    for attributes in grid(batch_dims=[0, 1, -1]):
        for indices in (ints([0, -1], [1, -2]), ints([9, 0], [-9, 1])):
            yield from layer("Gather", 8, x, indices, I64(-1), **attributes)
        yield from layer("GatherND", 8, x, ints([-1], [1]), **attributes)
    yield from layer("GatherElements", 6, x[:1, :2], ints([[0, -1], [1, -2]]), axis=-1)
    yield from layer("ScatterNDUpdate", 4, x, ints([-1, 0], [0, -2]), data(2, 4))
    for bounds in ((0, 1, 0.1), (5, 1, -1.5), (1, 5, -1), (0.1, 2.2, 0.3), (0.7, 5.5, 1.6)):
        for to in ("f32", "i32"):
            yield from layer("Range", 4, *map(F32, bounds), output_type=to)


if __name__ == "__main__":
    families = (elementwise, conversions, windows, interpolations, statistics, movements)
    peers = [sweep.openvino, sweep.openvino_reference]
    sys.exit(sweep.main((case for family in families for case in family()), peers, DISPUTED))
