"""Writes single ops to ONNX in many element types and operator sets, and runs them in ONNX Runtime.

usage: onnx_spellings.py LOWBIT [WORD]

Each result must pass the ONNX checker and give what `lowbit run` gives. WORD picks some ops.
"""

import re
import subprocess
import sys
import tempfile
from itertools import product
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort

OPSETS = (9, 11, 13, 21)
DTYPES = {"f16": "f2", "f32": "f4", "f64": "f8", "u8": "u1", "i8": "i1", "i16": "i2", "i32": "i4"}
FLOATS, BYTES = ("f16", "f32"), ("u8", "i8")
INTEGERS = (*BYTES, "i16", "i32")
NUMBERS = (*FLOATS, "f64", *INTEGERS)
CHANNELS = "[4,1,1]{1, 2, 3, 4}"
WINDOW = "strides=[2,1], dilations=[1,2], pads_begin=[1,0], pads_end=[2,1]"
WEIGHTS = "i8[4,1,2,2]{1, -2, 3, 4, 5, 6, -7, 8, 9, 1, 2, 3, -4, 5, 6, 7}"
MATRIX = "i8[2,6]{1, -2, 3, 4, 5, 6, -7, 8, 9, 1, 2, 3}"
BIAS = "i32[4]{1, 2, 3, 4}"
ZERO_POINTS = "i8[2,1]{1, 2}"

# The types of %x, which is [2,4,5,6], and the ops. T stands for its type.
OPS = {
    NUMBERS: [
        "relu(%x)",
        "negate(%x)",
        "add(%x, T{3})",
        f"maximum(%x, T{CHANNELS})",
        "prelu(%x, T{2})",
        "modulo(%x, T{3})",
        "power(%x, u8{2})",
        "equal(%x, T{3})",
        "less_equal(%x, T{3})",
        "where(bool[6]{1, 0, 0, 1, 1, 0}, %x, T{3})",
        "clamp(%x, T{1}, T[1]{4})",
        "pad(%x, i32[8]{0, 0, 1, 0, 0, 0, 2, 1}, T{3})",
        "pad(%x, i64[8]{0, 0, 1, 0, 0, 0, 2, 1}) {mode=symmetric}",
        "max_pool(%x) {kernel=[2,2], ceil_mode=true, strides=[2,2]}",
        "reduce_max(%x) {axes=[-1]}",
        "reduce_sum(%x, i32{1})",
        "arg_max(%x) {axis=1, last=true}",
        "resize(%x) {axes=[2,3], sizes=[7,9]}",
        "resize(%x) {coordinates=asymmetric, nearest=floor, axes=[3], scales=[2]}",
        "depth_to_space(%x) {block=2, depth_first=true}",
        "shuffle_channels(%x) {groups=2}",
        "flatten(%x) {axis=-1}",
        "slice(%x, i32[1]{-1}, i32[1]{0}, i32[1]{2}, i32[1]{-2})",
        "strided_slice(%x, i64[2]{0, 1}, i64[2]{2, 2}) {shrink_axis_mask=[0,1]}",
        "gather(%x, i32[2,2]{1, -1, 9, 0}) {axis=2, batch_dims=1, zero_outside=true}",
        "triangle(%x)",
        "dequantize(%x, f32{0.5}, T{1})",
        f"dequantize(%x, f32{{0.5}}, i32{CHANNELS})",
        f"dequantize(%x, f16{CHANNELS}) {{type=f16}}",
    ],
    (*FLOATS, "f64"): [
        "quantize(%x, T{0.5}, u8{3})",
        f"quantize(%x, f32{CHANNELS}) {{type=i8, low=-2, high=1}}",
        "quantize(%x, f32{0.5}, i16{3}) {type=i16, low=-2}",
        "quantize(%x, f32{0.5}, u8{3}) {zero_first=true}",
        "quantize(%x, f32{0.5}) {type=i32, rounding=half_away}",
        "fake_quantize(%x, T{-2}, T{2}, T{-2}, T{2}) {levels=9}",
        "softmax(%x) {axis=1}",
        "mvn(%x) {axes=[2,3], epsilon=0.01}",
    ],
    FLOATS: [
        "gelu(%x)",
        "hard_swish(%x)",
        "layer_norm(%x, T[6]{1, 2, 3, 1, 2, 3})",
        "rms_norm(%x, T[6]{1, 2, 3, 1, 2, 3})",
        "reduce_mean(%x) {axes=[2,3], keep_dims=true}",
        "avg_pool(%x) {kernel=[2,2], auto_pad=same_lower}",
    ],
    INTEGERS: [
        "shift_codes(%x) {type=i32, offset=128}",
        f"matmul(%x, {MATRIX}, T{{3}}, {ZERO_POINTS}) {{transpose_b=true, type=i32}}",
        "matmul(%x, %x, _, T[5,1]{1, 2, 3, 4, 5}) {transpose_b=true, type=i32}",
        f"convolution(%x, {WEIGHTS}, {BIAS}, T{{3}}) {{groups=4, {WINDOW}, type=i32}}",
        f"convolution(%x, {WEIGHTS}) {{groups=4, dilations=[2,2], auto_pad=same_upper, type=i32}}",
        f"convolution(%x, {WEIGHTS}, _, T{CHANNELS}) {{groups=4, {WINDOW}, type=i64}}",
        f"deconvolution(%x, {WEIGHTS}, _, T{{3}}) {{{WINDOW}, type=i32}}",
    ],
    BYTES: [
        f"requantized_convolution(%x, f32{{1}}, T{{3}}, {WEIGHTS}, f32{{1}}, {zeros},"
        f" f32{{3}}, {zero}) {{groups=4}}"
        for zeros, zero in product(("i8{0}", "i8[4]{1, 2, 3, 4}"), ("u8{9}", "i8{9}"))
    ],
}


def check(lowbit: str, folder: Path, op: str, element: str) -> None:
    def call(command: str, *words: str | Path) -> None:
        done = subprocess.run(
            [lowbit, command, folder / "op.lowbit", *words],
            capture_output=True,
            text=True,
            check=False,
        )
        assert done.returncode == 0, done.stderr

    steps = np.random.default_rng(0).integers(0 if element == "u8" else -10, 11, (2, 4, 5, 6))
    x = (steps / (4 if element[0] == "f" else 1)).astype(DTYPES[element])
    np.save(folder / "x.npy", x)
    typed = re.sub(r"\bT\b", element, op)
    graph = f"graph(%x: {element}[2,4,5,6]) {{\n%y = {typed}\nreturn %y\n}}"
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    for opset in OPSETS:
        (folder / "op.lowbit").write_text(f'lowbit 1 !{{"onnx:opset"="{opset}"}}\n{graph}\n')
        call("run", "--input", folder / "x.npy", "-o", folder)
        call("convert", "-o", folder / "op.onnx")
        onnx.checker.check_model(folder / "op.onnx", full_check=True)
        (found,) = ort.InferenceSession(folder / "op.onnx", options).run(None, {"x": x})
        wanted = np.load(folder / "y.npy")
        tolerance = {"float16": 4e-3, "float32": 1e-5, "float64": 1e-5}.get(wanted.dtype.name, 0)
        assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape), (
            f"opset {opset}: other type"
        )
        assert np.allclose(found, wanted, tolerance, tolerance), f"opset {opset}: other values"


def main() -> int:
    word = sys.argv[2] if len(sys.argv) > 2 else ""
    cases = [case for types, ops in OPS.items() for case in product(ops, types) if word in case[0]]
    failures = 0
    with tempfile.TemporaryDirectory() as scratch:
        for op, element in cases:
            try:
                check(sys.argv[1], Path(scratch), op, element)
            except Exception as error:  # noqa: BLE001 (Whatever goes wrong is this case's verdict.)
                failures += 1
                print(f"{op}, T={element}: {' '.join(str(error).split())[:300]}", flush=True)
    print(f"{len(cases) - failures}/{len(cases)} pass, each in operator sets {OPSETS}")
    return 1 if failures or not cases else 0


if __name__ == "__main__":
    sys.exit(main())
