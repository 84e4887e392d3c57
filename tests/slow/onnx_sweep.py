"""Runs each ONNX op over its attributes' values, beside ONNX Runtime, the reference and OpenVINO.

usage: onnx_sweep.py LOWBIT [REGULAR EXPRESSION]
"""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import onnx
import sweep
from onnx import TensorProto, helper, numpy_helper
from sweep import Case, data, describe, grid, ints

F16, F32, U8, I8, I32, I64 = np.float16, np.float32, np.uint8, np.int8, np.int32, np.int64
EDGES = F32([0, -0.0, 0.5, -0.5, 1.5, 2.5, -2.5, 1e-8, 30, -30, 100, -100, 1e30, np.inf, -np.inf])
DISPUTED = {
    "MatMulInteger": "the standard has a zero point per row; the reference lays it along columns",
    "MaxPool .*SAME": "with gaps between windows, each peer pads in its own way",
    r"\w+Pool .*1, 1, 2\].*unsized": "at run time, lowbit refuses a pool that has no windows",
    "QuantizeLinear 2[35] float16.*float8": "OpenVINO skips roundings to f16",
    "Pad .*reflect": "only OpenVINO mirrors past the cropped data",
}
PADDINGS: list[dict[str, Any]] = [
    {},
    {"pads": [1, 2]},
    {"pads": [2, 0]},
    *grid(auto_pad=["SAME_UPPER", "SAME_LOWER", "VALID"]),
]


def op(kind: str, opset: int, *inputs: Any, outputs: int = 1, **attributes: Any) -> Case:
    """The first operand is an input, and the others are constants. Odd results are cast to f32.

    With `unsized`, the file does not give the last extent of the input.
    """
    label = f"{kind} {opset} {' '.join(describe(value) for value in inputs)} {attributes}"
    shape = [*inputs[0].shape[:-1], None] if attributes.pop("unsized", False) else inputs[0].shape
    names = ["" if value is None else f"x{port}" for port, value in enumerate(inputs)]
    results = [f"y{port}" for port in range(outputs)]

    def save(folder: Path) -> Path:
        nodes = [helper.make_node(kind, names, results, **attributes)]
        constants = [
            numpy_helper.from_array(np.asarray(value), name)
            for name, value in list(zip(names, inputs, strict=True))[1:]
            if name
        ]
        element = helper.np_dtype_to_tensor_dtype(inputs[0].dtype)
        graph = helper.make_graph(
            nodes,
            kind,
            [helper.make_tensor_value_info("x0", element, shape)],
            [helper.make_empty_tensor_value_info(name) for name in results],
            constants,
        )
        imports = [helper.make_opsetid("", opset)]
        model = helper.make_model_gen_version(graph, opset_imports=imports)
        model.ir_version = max(model.ir_version, 4)
        model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
        inferred = onnx.shape_inference.infer_shapes(model).graph.output[0].type.tensor_type
        if inferred.elem_type >= TensorProto.BFLOAT16:
            model.graph.node.append(helper.make_node("Cast", ["y0"], ["y"], to=TensorProto.FLOAT))
            model.graph.output[0].name = "y"
        onnx.save(model, path := folder / "model.onnx")
        return path

    return Case(label, save, {"x0": np.asarray(inputs[0])})


def elementwise() -> Iterator[Case]:
    x = np.append(EDGES, F32(np.nan))
    kinds = "Abs Neg Sign Relu Floor Ceil Round Sqrt Reciprocal Exp Log Tanh Sigmoid"
    for kind in kinds.split():
        yield op(kind, 21, x)
    kinds = "Erf IsNaN Softplus Mish HardSwish Gelu Elu LeakyRelu HardSigmoid"
    for kind in kinds.split():
        yield op(kind, 21, EDGES[:-2])
    for kind in ("Elu", "LeakyRelu", "HardSigmoid", "Swish"):
        for alpha in (-1.5, 0.0, 2.0):
            yield op(kind, 24, data(9), alpha=alpha)
    yield op("Gelu", 20, data(9), approximate="tanh")
    for dtype in (F32, F16, I8, U8, I32, I64):
        a, b = np.array([7, -7, 7, -7, 0, 100]), np.array([2, 2, -2, -2, -3, 3])
        for kind in ("Add", "Sub", "Mul", "Div", "Min", "Max", "Less", "Equal"):
            yield op(kind, 21, a.astype(dtype), b.astype(dtype))
        for opset, fmod in ((21, 0), (21, 1), (28, 0)):
            yield op("Mod", opset, a.astype(dtype), b.astype(dtype), fmod=fmod)
        yield op("Clip", 21, a.astype(dtype), dtype(5), dtype(2))
    for kind in ("Min", "Max", "PRelu", "Pow"):
        yield op(kind, 21, F32([np.nan, 1, -2, 0]), F32([1, np.nan, 0.5, 0]))
    for fmod in (0, 1):
        yield op("Mod", 28, F32([1, -1, 1, np.inf]), F32([np.inf, np.inf, 0, 2]), fmod=fmod)
    for base, exponent in ((I32, I32), (I64, F32), (F32, I64), (F16, F32)):
        yield op("Pow", 15, base([2, -2, 1, -1, 3]), exponent([3, 3, -1, -1, 2]))
    for shape in ((3,), (3, 1), (1, 3, 1), ()):
        yield op("PRelu", 16, data(2, 3, 3), data(*shape))
    for bounds in grid(min=[None, -1.0], max=[None, 2.0]):
        yield op("Clip", 9, EDGES[:-2], **bounds)
    for kind in ("Sum", "Mean", "Max"):
        yield op(kind, 13, data(2, 3), data(3), data(2, 1))


def conversions() -> Iterator[Case]:
    wide = np.append(EDGES, F32([np.nan, 1.0626, 449, 470, 58000, 62000, 7.3, 27, 0.06]))
    for to in (10, 16, 17, 18, 19, 20):
        for attributes in grid(saturate=[None, 0]):
            yield op("Cast", 21, wide, to=to, **attributes)
            yield op("Cast", 24, wide, to=to, **attributes)
    for to in (23, 27, 28):
        yield op("Cast", 28, wide[~np.isnan(wide)], to=to)
    for to in (2, 3, 4, 5, 6, 9, 21, 22, 25, 26):
        yield op("Cast", 25, I32([0, 1, -1, 9, 300, -300, 70000]), to=to)
        yield op("Cast", 25, F32([0, 0.9, 1, 0.5, 1.5]), to=to)
    ramp = np.linspace(-5, 5, 256)
    for opset in (19, 21, 23, 25):
        for dtype in (I8, U8, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2):
            yield op("QuantizeLinear", opset, F32(ramp), F32(0.01), np.zeros((), dtype))
            yield op("QuantizeLinear", opset, F16(ramp), F16(0.0437), np.zeros((), dtype))
    for x, scale in ((F16, F32), (F32, F16), (F32, F32), (F16, F16), (I32, F32)):
        for attributes in grid(precision=[None, 1, 10]):
            yield op("QuantizeLinear", 23, x(ramp), scale(0.0437), I8(3), **attributes)
    yield op("QuantizeLinear", 13, I32([7, -7, 5]), F32(2), I8(0))
    for attributes in grid(output_dtype=[3, 4, 5, 21, 22, 23, 25, 26, 27, 28]):
        yield op("QuantizeLinear", 28, F32(ramp), F32(0.5), **attributes)
    for axis in (0, 1, -1, -2):
        for kind, x in (("QuantizeLinear", data(3, 3)), ("DequantizeLinear", data(3, 3, dtype=I8))):
            yield op(kind, 21, x, data(3, low=0.1), data(3, dtype=I8), axis=axis)
            shape = (2, 3) if axis % 2 == 0 else (3, 2)
            zero = data(*shape, dtype=I8)
            yield op(kind, 21, x, data(*shape, low=0.1), zero, axis=axis, block_size=2)
    yield op("QuantizeLinear", 21, data(3), data(3, low=0.1), data(3, dtype=I8), axis=0)
    for attributes in grid(output_dtype=[None, 1, 10]):
        yield op("DequantizeLinear", 23, I8([1, -77, 127]), F16(0.0437), I8(3), **attributes)
        yield op("DequantizeLinear", 23, I32([1, -7777, 2049]), F32(0.0437), **attributes)
    for x in (data(9), data(9, low=1), data(9, high=-1), np.zeros(3, F32)):
        yield op("DynamicQuantizeLinear", 11, x, outputs=3)


def products() -> Iterator[Case]:
    for a, b in (((3,), (3,)), ((3,), (2, 3, 4)), ((2, 1, 2, 3), (3, 3, 2)), ((2, 0), (0, 3))):
        yield op("MatMul", 13, data(*a), data(*b))
    for attributes in grid(transA=[None, 1], transB=[None, 1], alpha=[None, 0.5], beta=[0.0, 2.0]):
        for opset, shape in ((13, (3, 3)), (29, (3,)), (29, (2, 3, 3))):
            yield op("Gemm", opset, data(*shape), data(3, 3), data(3), **attributes)
    for equation in ("ij,jk->ik", "ji,kj->ik", "ij,jk", "ij,jk->ki", "ij,ij->ij"):
        yield op("Einsum", 12, data(3, 3), data(3, 3), equation=equation)
    for padding in PADDINGS:
        for window in grid(strides=[None, [2], [4]], dilations=[None, [2]]):
            yield op("Conv", 22, data(1, 4, 8), data(2, 2, 3), group=2, **padding, **window)
            codes = (data(1, 2, 8, dtype=U8, low=0), data(2, 2, 2, dtype=U8, low=0))
            yield op("ConvInteger", 10, *codes, U8(2), U8(1), **padding, **window)
            for extra in ({}, {"output_padding": [1]}, {"output_shape": [8]}):
                if "strides" in window or not extra:
                    x, w = data(1, 2, 4), data(2, 1, 3)
                    yield op("ConvTranspose", 22, x, w, **padding, **window, **extra)
    a, b = data(3, 3, dtype=U8, low=0, high=200), data(3, 3, dtype=I8)
    for a_zero in (None, U8(3), U8([1, 2, 3])):
        for b_zero in (None, I8([1]), I8([1, 2, 3])):
            yield op("MatMulInteger", 10, a, b, a_zero, b_zero)
    for real in (F32, F16):
        left = (a, real(0.3), U8(100))
        yield op("QLinearMatMul", 21, *left, b, real(0.21), I8(1), real(0.7), U8(9))
    for attributes in grid(transA=[None, 1], transB=[None, 1], alpha=[None, 0.5]):
        operands = (a, F32(0.3), U8(100), b, data(3, low=0.1), I8([0, 0, 0]), I32([5, -70, 9]))
        yield op("QGemm", 13, *operands, domain="com.microsoft", **attributes)


def pools() -> Iterator[Case]:
    x = data(1, 1, 8)
    codes = (data(1, 1, 8, dtype=U8, low=0, high=255), F32(0.1), U8(7), F32(0.13), U8(20))
    for padding in PADDINGS:
        for window in grid(kernel_shape=[[3]], strides=[[1], [2], [4]], ceil_mode=[None, 1]):
            window |= padding
            for dilation in grid(dilations=[None, [2]]):
                yield op("MaxPool", 22, x, **window, **dilation)
                for count in (0, 1):
                    yield op("AveragePool", 22, x, count_include_pad=count, **window, **dilation)
            for count in (0, 1):
                window["count_include_pad"] = count
                yield op("AveragePool", 11, x, **window)
                yield op("QLinearAveragePool", 13, *codes, domain="com.microsoft", **window)
    for padding in PADDINGS[:5]:
        for window in grid(
            strides=[[2]], dilations=[[1], [3]], ceil_mode=[1], unsized=[None, True]
        ):
            for extent in (2, 7):
                more = {"kernel_shape": [3], **window, **padding}
                yield op("MaxPool", 19, data(1, 1, extent), **more)
                for count in (0, 1):
                    yield op("AveragePool", 19, data(1, 1, extent), count_include_pad=count, **more)
    for attributes in grid(storage_order=[0, 1], pads=[None, [1, 0, 0, 1]]):
        yield op("MaxPool", 22, data(2, 2, 3, 4), outputs=2, kernel_shape=[2, 2], **attributes)
    for kind in ("GlobalMaxPool", "GlobalAveragePool"):
        yield op(kind, 22, data(2, 2, 3))


def statistics() -> Iterator[Case]:
    for kind in ("Sum", "Mean", "Max", "Min", "Prod", "L2"):
        for axes in (None, ints(), ints(-1, 0), ints(1, 1)):
            for attributes in grid(keepdims=[0], noop_with_empty_axes=[None, 1]):
                yield op(f"Reduce{kind}", 18, data(2, 3, 2), axes, **attributes)
        for x in (data(2, 0), data(2, 5, dtype=I32, low=-9), F32([[1, np.nan, 2]])):
            yield op(f"Reduce{kind}", 18, x, ints(1))
        yield op(f"Reduce{kind}", 18, data())
    for attributes in grid(axis=[None, -1], keepdims=[None, 0], select_last_index=[None, 1]):
        for kind in ("ArgMax", "ArgMin"):
            yield op(kind, 13, F32([[1, 1, 0], [1, 0, 0]]), **attributes)
    for attributes in grid(axis=[None, 0, 1, -1]):
        for opset in (11, 13):
            yield op("Softmax", opset, data(2, 3, 2), **attributes)
            yield op("LogSoftmax", opset, data(2, 3, 2), **attributes)
        for opset in (11, 17):
            x = data(2, 3, 2)
            scale = data(*x.shape[attributes.get("axis", -1) :])
            yield op("LayerNormalization", opset, x, scale, epsilon=0.1, **attributes)
    for shape in ((4,), (4, 1), (2, 1, 3)):
        for dtype in (F32, F16):
            yield op("BatchNormalization", 15, data(*shape, dtype=dtype), *[data(1, low=1)] * 4)
    yield op("InstanceNormalization", 22, data(2, 3, 4), data(3), data(3), epsilon=0.1)
    for kind, gates, extra in (("LSTM", 4, [None]), ("GRU", 3, [None, 1])):
        directions = ["forward", "reverse", "bidirectional"]
        for attributes in grid(direction=directions, linear_before_reset=extra, hidden_size=[2]):
            count = 2 if attributes["direction"] == "bidirectional" else 1
            weights = [data(count, 2 * gates, 2) / 4 for _ in "wr"] + [data(count, 4 * gates) / 4]
            for lengths in (None, I32([3, 1]), I32([0, 2])):
                operands = (data(3, 2, 2), *weights, lengths, data(count, 2, 2))
                yield op(kind, 22, *operands, outputs=2, **attributes)


def resizes() -> Iterator[Case]:
    x = data(1, 1, 1, 5)
    modes = [
        *grid(nearest_mode=["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]),
        {"mode": "linear"},
        {"mode": "cubic"},
        {"mode": "cubic", "exclude_outside": 1, "cubic_coeff_a": -0.5},
    ]
    mappings = "half_pixel half_pixel_symmetric pytorch_half_pixel align_corners asymmetric"
    for mapping in mappings.split():
        for mode in modes:
            attributes = {"coordinate_transformation_mode": mapping, **mode}
            for scale in (0.3, 0.5, 0.6, 1.1, 1.7, 2):
                yield op("Resize", 19, x, None, F32([1, 1, 1, scale]), **attributes)
            for size in (1, 3, 9):
                yield op("Resize", 19, x, None, None, ints(1, 1, 1, size), **attributes)
    for mode in grid(mode=["nearest", "linear"]):
        for scale in (0.6, 1.7, 3):
            yield op("Resize", 10, x, F32([1, 1, 1, scale]), **mode)
            yield op("Resize", 18, x, None, F32([scale]), axes=[-1], **mode)
            yield op("Resize", 13, U8(x * 30 + 128), None, F32([1, 1, 1, scale]), **mode)
        yield op("Upsample", 9, x, F32([1, 1, 2, 1.7]), **mode)


def movements() -> Iterator[Case]:
    x = data(2, 3, 4)
    for mode in ("constant", "edge", "reflect", "wrap"):
        for begin, end in ((1, 2), (-1, 2), (2, -2), (4, -3), (-1, -1), (7, 0), (-6, 3)):
            yield op("Pad", 21, data(1, 5), ints(0, begin, 0, end), mode=mode)
        yield op("Pad", 21, x, ints(1, 1), F32(3), ints(-1), mode=mode)
    for start, end in ((1, 3), (-1, -9), (9, 0), (-9, 9), (2, 2), (-9, -20), (3, 2**63 - 1)):
        for step in (1, 2, -1, -3):
            yield op("Slice", 13, data(5), ints(start), ints(end), ints(-1), ints(step))
    for attributes in grid(blocksize=[2], mode=[None, "DCR", "CRD"]):
        yield op("DepthToSpace", 28, data(1, 8, 1, 2), **attributes)
        yield op("SpaceToDepth", 28, data(1, 2, 2, 4), **attributes)
    for attributes in grid(start=[None, 1, -1, -9, 9], end=[None, 0, -1, 9]):
        yield op("Shape", 21, x, **attributes)
    for axis in (0, 1, -1):
        yield op("Flatten", 21, x, axis=axis)
        yield op("Concat", 13, x, x, axis=axis)
        yield op("Gather", 13, x, ints([0, -1], [1, -2]), axis=axis)
        yield op("Gather", 13, x, ints(), axis=axis)
        yield op("GatherElements", 13, x, ints([[0, -1], [1, -2]]), axis=axis)
    for extent in (3, 4, 5, 6, 7):
        yield op("Split", 18, data(extent), outputs=3, num_outputs=3)
    yield op("Split", 18, data(5), ints(0, 5), outputs=2)
    yield op("Flatten", 21, x, axis=3)
    yield op("Reshape", 21, x, ints(0, -1))
    yield op("Reshape", 21, data(0, 3), ints(3, 0), allowzero=1)
    for axes in (None, ints(), ints(0, -1), ints(0, 0)):
        yield op("Squeeze", 21, data(1, 2, 1), axes)
    for axes in (ints(3, 0), ints(-1, -4), ints()):
        yield op("Unsqueeze", 21, data(2, 3), axes)
    yield op("Transpose", 21, x)
    yield op("Expand", 13, data(3, 1), ints(2, 1, 0))
    yield op("Tile", 13, x, ints(2, 0, 1))
    for dtype in (I64, I32):
        yield op("GatherND", 29 if dtype is I32 else 18, x, dtype([[-1], [1]]), batch_dims=1)
        yield op("ScatterND", 29 if dtype is I32 else 18, x, dtype([[-1, 0], [0, -2]]), data(2, 4))
    yield op("ScatterND", 29, data(2), np.zeros((1, 0), I64), data(1, 2))
    for diagonal in (None, I64(1), I64(-9)):
        for upper in (0, 1):
            yield op("Trilu", 14, x, diagonal, upper=upper)
    for bounds in ((0, 1, 0.1), (5, 1, -1.5), (1, 5, -1), (0, 0.3, 0.1), (0.1, 2.2, 0.3)):
        yield op("Range", 11, *map(F32, bounds))
        yield op("Range", 27, *map(F16, bounds))
    yield op("Range", 27, F16(1), F16(4100), F16(2))


def rarities() -> Iterator[Case]:
    """Valid forms that exporters seldom write."""
    x = data(2, 3, 4)
    for shape in ((), (1,), (1, 1, 4), (3, 4), (2, 1, 4)):
        yield op("LayerNormalization", 17, x, data(*shape), data(*shape))
    yield op("InstanceNormalization", 22, data(2, 3), data(3), data(3))
    exponent = np.array(0.5, ml_dtypes.float8_e8m0fnu)
    yield op("QuantizeLinear", 25, x, exponent)
    yield op("DequantizeLinear", 25, I8(x), exponent, output_dtype=TensorProto.FLOAT)
    yield op("QuantizeLinear", 25, I32([7, -7, 5]), I32(2), I8(0))
    yield op("QuantizeLinear", 21, data(), F32([0.5]), U8([3]))
    yield op("QuantizeLinear", 21, data(2, 3), data(2, 1, low=1), axis=1, block_size=8)
    yield op("Gemm", 13, data(2, 3, dtype=I32), data(3, 2, dtype=I32), I32(1), alpha=2.0)
    yield op("Gemm", 13, data(2, 0), data(0, 2), data(2, 1))
    yield op("Conv", 22, data(0, 1, 4), data(1, 1, 2))
    yield op("ConvTranspose", 22, data(1, 1, 3), data(1, 1, 2), output_padding=[1], dilations=[2])
    for kind in ("MaxPool", "AveragePool"):
        yield op(kind, 22, data(1, 1, 2), kernel_shape=[3])
    for kind in ("ReduceMax", "ReduceMin"):
        yield op(kind, 20, x > 0, ints(1))
    yield op("ArgMax", 13, data(0, 3), axis=1)
    yield op("Softmax", 13, data(2, 0))
    yield op("Flatten", 21, data(), axis=0)
    yield op("Transpose", 21, data())
    yield op("Tile", 13, data(), ints())
    yield op("Expand", 13, x, ints())
    yield op("Reshape", 21, data(1), ints())
    yield op("Reshape", 21, data(0, 3), ints(0, -1))
    yield op("Unsqueeze", 21, x, I64(1))
    yield op("Unsqueeze", 21, data(), ints(0))
    yield op("Concat", 13, x, data(2, 0, 4), axis=1)
    yield op("Slice", 13, x, ints(), ints())
    yield op("Slice", 13, data(0), ints(-1), ints(-9), ints(0), ints(-1))
    yield op("Split", 18, data(0), outputs=2, num_outputs=2)
    yield op("Pad", 21, data(0, 2), ints(1, 0, 1, 0))
    yield op("Pad", 21, data(), ints())
    yield op("Clip", 13, x, F32([-1]), F32([[1]]))
    yield op("Resize", 19, data(1, 1, 2, 2), None, F32([1, 1, 0.4, 1]))
    yield op("Resize", 13, data(1, 1, 2, 2), F32([]), F32([]), ints(1, 1, 3, 3))
    yield op("Resize", 19, x > 0, None, F32([1, 1, 2]))
    yield op("ConstantOfShape", 21, ints())
    yield op("Size", 21, data())
    yield op("Where", 16, x > 0, data(), data(3, 1))
    yield op("Erf", 9, I32([0, 1, -9]))


if __name__ == "__main__":
    families = (elementwise, conversions, products, pools, statistics, resizes, movements, rarities)
    peers = [sweep.onnxruntime, sweep.reference, sweep.openvino]
    sys.exit(sweep.main((case for family in families for case in family()), peers, DISPUTED))
