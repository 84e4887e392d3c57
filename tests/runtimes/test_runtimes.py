"""Loads written files in ONNX Runtime and OpenVINO at their default settings.

The program under test is named by the environment variable LOWBIT.
"""

import argparse
import os
import subprocess
from collections import Counter

import numpy as np
import onnx
import pytest
import random_graphs
from reference import Reference
from runners import Case, openvino_core, openvino_runner, ort_runner

LOWBIT = os.environ["LOWBIT"]


def lowbit(*arguments):
    command = [LOWBIT, *map(str, arguments)]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def numbers(element, shape, low, high):
    values = np.random.default_rng(len(shape)).integers(low, high + 1, shape)
    return f"{element}{list(shape)}{{{', '.join(map(str, values.ravel()))}}}"


def quantized(name, value, scale=0.03, zero=128):
    grid = f"f32{{{scale}}}, u8{{{zero}}}"
    return f"%{name}_q = quantize(%{value}, {grid}) %{name} = dequantize(%{name}_q, {grid})\n"


def weights(name, *shape, most=127):
    return f"%{name} = dequantize({numbers('i8', shape, -most, most)}, f32{{0.0021}})\n"


class Model:
    """A graph from %x, of which %a is the quantized form, to %y."""

    def __init__(self, folder, shape, body, declared=None):
        self.folder, self.source = folder, folder / "source.onnx"
        head = f"lowbit 1\ngraph(%x: f32{declared or shape})"
        text = f"{head} {{\n{quantized('a', 'x')}{body}\nreturn %y }}"
        (folder / "source.lowbit").write_text(text)
        lowbit("convert", folder / "source.lowbit", "-o", self.source)
        random = np.random.default_rng(0)
        feeds = [{"x": random.normal(mean, 1, shape).astype(np.float32)} for mean in (0, 3)]
        self.reference = Reference(Case(onnx.load(self.source), feeds))

    def lower(self, target):
        path = self.folder / ("out.xml" if target.startswith("openvino") else "out.onnx")
        self.summary = lowbit("lower", self.source, "-o", path, "--target", target, "--verify")
        return path

    def mismatch(self, path, steps=1e-3):
        runner = openvino_runner if path.suffix == ".xml" else ort_runner
        return self.reference.mismatch(lambda: runner(str(path), True), steps)


def kernels_of_onnxruntime(path):
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.optimized_model_filepath = str(path.with_name("optimized.onnx"))
    ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return Counter(node.op_type for node in onnx.load(options.optimized_model_filepath).graph.node)


def layer_types_of_openvino(path):
    compiled = openvino_core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    facts = [op.get_rt_info() for op in compiled.get_runtime_model().get_ops()]
    layers = ("Convolution", "Deconvolution", "FullyConnected", "MatMul")
    found = [fact for fact in facts if fact["layerType"].astype(str) in layers]
    return [fact["runtimePrecision"].astype(str) for fact in found]


IMAGE = [1, 4, 7, 7]
PER_AXIS = "f32[4,1,1]{0.02, 0.03, 0.05, 0.07}, u8[4,1,1]{128}"
UNSAFE_GROUPS = {
    "two quantizers in a row": quantized("y", "a", 0.047, 100),
    "an overhanging average": "%p = avg_pool(%a) {kernel=[2,2], strides=[2,2], ceil_mode=true, "
    "count_padding=true}" + quantized("y", "p", 0.0311),
    "a grid for each channel": f"%q = quantize(%a, {PER_AXIS}) %d = dequantize(%q, {PER_AXIS})"
    "%s = sigmoid(%d)" + quantized("y", "s", 0.004, 0),
    "factors of both signs": "%t = tanh(%a) %d = divide(%t, f32[1,4,1,1]{0.7, -0.9, 1.1, -2})"
    + quantized("y", "d", 0.011),
    "a quantized constant": f"%q = quantize(%x, {PER_AXIS}) %d = dequantize(%q, {PER_AXIS})"
    + weights("c", 7, 1)
    + "%y = add(%c, %d)",
    "a float bias": weights("w", 3, 4, 1, 1, most=9)
    + "%c = convolution(%a, %w, f32[3]{0.00003})"
    + quantized("y", "c", 0.00011),
}


@pytest.mark.parametrize("group", UNSAFE_GROUPS)
def test_no_fusion_changes_a_result(tmp_path, group):
    model = Model(tmp_path, IMAGE, UNSAFE_GROUPS[group])
    for path in (model.source, model.lower("onnx"), model.lower("openvino")):
        assert model.mismatch(path) is None


def test_a_quantized_constant_keeps_its_axis_when_extents_are_unknown(tmp_path):
    body = (
        weights("c", 8, 1)
        + "%p = avg_pool(%a) {kernel=[1]} %s = add(%a, %c)"
        + quantized("b", "s")
        + "%y = concat(%p, %b) {axis=2}"
    )
    model = Model(tmp_path, [1, 8, 4], body, declared="[?,8,?]")
    assert model.mismatch(model.lower("openvino")) is None


def test_a_single_channel_is_tiled_when_extents_are_unknown(tmp_path):
    body = "%p = avg_pool(%a) {kernel=[2,1]} %r = relu(%p) %y = tile(%r, i64[4]{1, 2, 1, 2})"
    model = Model(tmp_path, [2, 1, 5, 3], body, declared="[2,1,5,W]")
    assert model.mismatch(model.lower("openvino")) is None


@pytest.mark.parametrize("side", ["same_upper", "same_lower"])
@pytest.mark.parametrize("extents", [(6, 7), (5, 9)])
def test_a_wide_convolution_pads_unknown_extents(tmp_path, side, extents):
    body = (
        f"%w = dequantize({numbers('i16', (3, 2, 3, 2), -999, 999)}, f32{{0.0002}})"
        f"%y = convolution(%a, %w) {{strides=[2,3], auto_pad={side}}}"
    )
    model = Model(tmp_path, [1, 2, *extents], body, declared="[1,2,H,W]")
    model.source = tmp_path / "source.lowbit"  # Its ONNX form has no 16-bit codes.
    assert model.mismatch(model.lower("scale-shift")) is None
    assert "Integer: 1 of 1" in model.summary


def test_a_channel_multiplier_is_quantized_rightly(tmp_path):
    body = (
        "%w = dequantize(i8[9,1,1,2]{-62, -22, -43, -54, 57, -22, -53, -10, -9, 12, -11, -8, -56, "
        f"4, -33, -28, 24, -43}}, f32[9,1,1,1]{{{', '.join(f'0.00{k}' for k in range(1, 10))}}})"
        f"%c = convolution(%a, %w, {numbers('f32', (9,), -1, 1)}) {{groups=3}}"
    )
    model = Model(tmp_path, [1, 3, 1, 6], body + quantized("y", "c", 0.0193, 126))
    assert model.mismatch(model.lower("openvino")) is None


SINGLE_WEIGHTS = {
    "float": "%h = matmul(%x, f32[4]{1, 2, 3, 4}) %y = matmul(%h, f32[1]{0.5})",
    "integer": weights("v", 4, 1, most=63)
    + weights("w", 1, 1, most=63)
    + "%h = matmul(%a, %v)"
    + quantized("b", "h")
    + "%y = matmul(%b, %w)",
}


@pytest.mark.parametrize("kind", SINGLE_WEIGHTS)
def test_a_product_with_a_single_weight_compiles(tmp_path, kind):
    model = Model(tmp_path, [1, 4], SINGLE_WEIGHTS[kind])
    assert model.mismatch(model.lower("openvino")) is None


def test_a_correction_does_not_share_packed_weights_with_its_layer(tmp_path):
    body = (
        weights("w", 16, 2, 2, 2, most=63)
        + "%s = add(%a, f32{0.4}) %y = convolution(%s, %w) "
        + "{pads_begin=[0,1], pads_end=[1,0], groups=4}"
    )
    model = Model(tmp_path, [2, 8, 6, 5], body, declared="[N,8,H,W]")
    assert model.mismatch(model.lower("openvino")) is None


def test_a_safe_group_is_still_fused(tmp_path):
    model = Model(
        tmp_path,
        IMAGE,
        quantized("b", "x", 0.05) + "%s = add(%a, %b)" + quantized("y", "s", 0.0711),
    )
    assert kernels_of_onnxruntime(model.lower("onnx"))["QLinearAdd"] == 1


LAYERS = {
    "padded": (IMAGE, weights("w", 8, 4, 3, 3) + "%y = convolution(%a, %w) {pads_begin=[1,1]}"),
    "pointwise": (IMAGE, weights("w", 8, 4, 1, 1) + "%y = convolution(%a, %w) {strides=[2,2]}"),
    "depthwise": (IMAGE, weights("w", 4, 1, 3, 3) + "%y = convolution(%a, %w) {groups=4}"),
    "grouped": (IMAGE, weights("w", 6, 2, 3, 3) + "%y = convolution(%a, %w) {groups=2}"),
    "transposed": (IMAGE, weights("w", 4, 8, 2, 2) + "%y = deconvolution(%a, %w) {strides=[2,2]}"),
    "after a transpose": (
        [2, 16, 12],
        weights("w", 16, 8) + "%t = transpose(%a) {order=[0,2,1]} %y = matmul(%t, %w)",
    ),
    "two small matrices": (
        [2, 16],
        weights("v", 16, 8, most=63)
        + weights("w", 8, 4, most=63)
        + "%h = matmul(%a, %v)"
        + quantized("b", "h")
        + "%y = matmul(%b, %w)",
    ),
}


@pytest.mark.parametrize("layer", LAYERS)
def test_integer_layers_are_exact_and_on_integer_kernels(tmp_path, layer):
    model = Model(tmp_path, *LAYERS[layer])
    assert model.mismatch(model.lower("onnx")) is None
    path = model.lower("openvino")
    assert model.mismatch(path) is None
    assert set(layer_types_of_openvino(path)) == {"u8"}


def test_the_fast_targets_need_one_kernel_for_a_layer(tmp_path):
    statistics = ", ".join(["f32[16]{1.3}"] * 4)
    body = weights("w", 16, 4, 3, 3, most=63) + "%c = convolution(%a, %w, f32[16]{0.123})"
    body += f"%n = batch_norm(%c, {statistics}) %r = relu(%n)" + quantized("y", "r", zero=0)
    model = Model(tmp_path, IMAGE, body)
    model.lower("onnx")
    assert "onnxruntime-fast is markedly quicker" in model.summary
    path = model.lower("onnxruntime-fast")
    assert "Lossy: fold-into-convolution" in model.summary
    assert model.mismatch(path, steps=0.25) is None
    kernels = kernels_of_onnxruntime(path)
    assert kernels["QLinearConv"] == 1
    assert not kernels.keys() & {"Add", "BatchNormalization", "Relu"}


def test_the_summary_says_what_saturation_costs(tmp_path):
    model = Model(tmp_path, *LAYERS["padded"])
    assert len(layer_types_of_openvino(model.lower("openvino"))) == 2
    assert "openvino-fast is markedly quicker" in model.summary
    assert "can saturate" not in model.summary
    assert len(layer_types_of_openvino(model.lower("openvino-fast"))) == 1
    assert "1 layer can saturate" in model.summary


def test_scaled_sums_use_the_runtimes_own_operator_only_when_asked(tmp_path):
    model = Model(tmp_path, [2, 3, 16], weights("w", 16, 8, most=63) + "%y = matmul(%a, %w)")
    assert {node.domain for node in onnx.load(model.lower("onnx")).graph.node} == {""}
    path = model.lower("onnxruntime-fast")
    assert kernels_of_onnxruntime(path)["MatMulIntegerToFloat"] == 1
    assert model.mismatch(path) is None


def test_grouped_weights_stay_packed_from_ir_to_onnx(tmp_path):
    body = (
        f"%g = dequantize({numbers('u4', [64, 4, 32], 0, 15)}, {numbers('f32', [64, 4, 1], 1, 3)})"
    )
    body += "%w = reshape(%g) {shape=[64,128]} %t = tanh(%a) %y = matmul(%t, %w) {transpose_b=true}"
    model = Model(tmp_path, [2, 128], body)
    as_ir = model.lower("openvino")
    lowbit("lower", as_ir, "-o", back := tmp_path / "back.onnx")
    assert max(as_ir.with_suffix(".bin").stat().st_size, back.stat().st_size) < 64 * 128
    assert kernels_of_onnxruntime(back)["MatMulNBits"] == 1
    assert model.mismatch(as_ir) is None
    assert model.mismatch(back) is None


def test_random_graphs():
    options = argparse.Namespace(lowbit=LOWBIT, strict=True, keep=None)
    found = [random_graphs.run_seed(seed, random_graphs.TARGETS, options) for seed in range(40)]
    assert found.count(None) < 8, "too few of the graphs are valid"
    for seed, findings in enumerate(found):
        assert not [f for f in findings or () if random_graphs.fails_run(f, options)], seed
