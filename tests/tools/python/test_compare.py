import json
from pathlib import Path

import numpy as np
import pytest
from onnxruntime import quantization
from onnxruntime.quantization import qdq_loss_debug

import lowbit

DEMO = Path(__file__).parents[3] / "tools/demo"
FLOAT, QUANTIZED = DEMO / "fashion_cnn_float.onnx", DEMO / "fashion_cnn.onnx"
INPUTS = {"image": np.load(DEMO / "images.npy")}


def decibels(expected: np.ndarray, actual: np.ndarray) -> float:
    return 20 * np.log10(np.linalg.norm(expected) / np.linalg.norm(expected - actual))


class Twins:
    """A random network in float, and quantized with other names and its BatchNorms folded.

    One layer has 3 to 5 bits, for its weights or its input. The others have 8.
    """

    def __init__(self, seed: int) -> None:
        self.random = random = np.random.default_rng(seed)
        self.convolves, self.fake = random.random(2) < [0.7, 0.3]
        self.float, self.quantized = lowbit.Builder(), lowbit.Builder()
        shape = [16, 6, 6, 6] if self.convolves else [64, 12]
        self.inputs = {"x": random.standard_normal(shape, np.float32)}
        x, q = (builder.input("x", "f32", shape) for builder in (self.float, self.quantized))
        depth = random.integers(3, 9)
        self.coarse, self.part = (
            f"layer{random.integers(depth)}",
            random.choice(["weights", "input"]),
        )
        for index in range(depth):
            y, r = self.layer(f"layer{index}", x, q)
            if y.shape == x.shape and random.random() < 0.5:
                y, r = self.float.add("add", y, x), self.quantized.add("add", q, r)
            activation = random.choice(["relu", "relu", "tanh", "hard_swish"])
            x, q = self.float.add(activation, y), self.quantized.add(activation, r)
        self.models = self.float.build({"y": x}), self.quantized.build({"out": q})

    def bits(self, name: str, part: str) -> int:
        return int(self.random.integers(3, 6)) if (name, part) == (self.coarse, self.part) else 8

    def quantize(self, x, q, bits: int):
        values = lowbit.run(self.float.build({"y": x}), self.inputs)["y"]
        low, high, top = min(float(values.min()), 0.0), float(values.max()), 2**bits - 1
        if self.fake:
            return self.quantized.add("fake_quantize", q, low, high, low, high, levels=top + 1)
        scale = (high - low) / top
        codes = self.quantized.add("quantize", q, scale, round(-low / scale), high=top)
        return self.quantized.dequantize(codes, scale, round(-low / scale))

    def layer(self, name: str, x, q):
        random, channels = self.random, int(self.random.choice([8, 8, 12]))
        size = int(random.choice([1, 3]))
        shape = (channels, x.shape[1], size, size) if self.convolves else (channels, x.shape[1])
        weights = (random.standard_normal(shape) / np.prod(shape[1:]) ** 0.5).astype(np.float32)
        pads = {"pads_begin": [size // 2] * 2, "pads_end": [size // 2] * 2}
        op, attributes = (
            ("convolution", pads) if self.convolves else ("gemm", {"transpose_b": True})
        )
        y = self.float.add(op, x, weights, name=name, **attributes)
        gain = random.uniform(0.5, 2, channels) * random.choice([-1, 1], channels)
        gain, bias, zeros = np.float32([gain, random.normal(0, 0.2, channels), np.zeros(channels)])
        y = self.float.add("batch_norm", y, gain, bias, zeros, zeros + 1, epsilon=0)

        folded = (weights.T * gain).T
        scale = np.abs(folded).max(tuple(range(1, len(shape))), keepdims=True)
        scale /= 2 ** (self.bits(name, "weights") - 1) - 1
        codes = self.quantized.constant(np.rint(folded / scale), "i8")
        operands = (
            self.quantize(x, q, self.bits(name, "input")),
            self.quantized.dequantize(codes, scale),
        )
        return y, self.quantized.add(op, *operands, bias, **attributes)


def test_the_coarse_layer_of_a_random_network_ranks_first() -> None:
    found = blamed = 0
    for seed in range(100):
        twins = Twins(seed)
        layers = lowbit.compare(*twins.models, twins.inputs).layers
        assert all(layer.partner and not layer.note for layer in layers), seed
        found += layers[0].name == twins.coarse
        weights_are_worse = layers[0].weights_sqnr_db < layers[0].activations_sqnr_db
        blamed += weights_are_worse == (twins.part == "weights")
    print(f"the coarse layer came first in {found} of 100, and its coarse part in {blamed}")
    assert min(found, blamed) >= 95


def test_every_figure_of_one_layer_matches_numpy() -> None:
    random = np.random.default_rng(0)
    x, w = (
        random.standard_normal((200, 16), np.float32),
        random.standard_normal((16, 8), np.float32),
    )
    codes = np.clip(np.rint(w * 2), -3, 3)
    plain, rounded = lowbit.Builder(), lowbit.Builder()
    y = plain.add("matmul", plain.input("x", "f32", ["N", 16]), w)
    q = rounded.add("quantize", rounded.input("x", "f32", ["N", 16]), 0.25, type="i4")
    r = rounded.add(
        "matmul",
        rounded.dequantize(q, 0.25),
        rounded.dequantize(rounded.constant(codes, "i4"), 0.5),
    )
    (layer,) = lowbit.compare(plain.build({"y": y}), rounded.build({"y": r}), {"x": x}).layers

    seen = np.clip(np.rint(x * 4), -8, 7) / 4
    exact, halfway, actual = x @ w, seen @ w, seen @ codes / 2
    assert layer.sqnr_db == pytest.approx(decibels(exact, actual), abs=0.01)
    assert layer.own_sqnr_db == pytest.approx(layer.sqnr_db, abs=0.01)
    assert layer.activations_sqnr_db == pytest.approx(decibels(exact, halfway), abs=0.01)
    assert layer.weights_sqnr_db == pytest.approx(
        decibels(exact, exact + actual - halfway), abs=0.01
    )
    assert layer.clipped == pytest.approx(np.mean(np.rint(x * 4) != seen * 4), abs=1e-3)
    assert [(use.role, use.codes_used) for use in layer.quantizers] == [
        ("input", 1),
        ("weights", 7 / 16),
    ]


class Reader(quantization.CalibrationDataReader):
    def __init__(self) -> None:
        self.batches = iter([INPUTS])

    def get_next(self):
        return next(self.batches, None)


def test_piled_up_error_agrees_with_onnxruntime(tmp_path: Path) -> None:
    def activations(model):
        qdq_loss_debug.modify_model_output_intermediate_tensors(model, tmp_path / "probe.onnx")
        return qdq_loss_debug.collect_activations(tmp_path / "probe.onnx", Reader())

    quantization.quantize_static(FLOAT, tmp_path / "q.onnx", Reader())
    pairs = qdq_loss_debug.create_activation_matching(
        activations(tmp_path / "q.onnx"), activations(FLOAT)
    )
    layers = lowbit.compare(FLOAT, tmp_path / "q.onnx", INPUTS).layers
    assert len(layers) == 4
    for layer in layers:
        pair = pairs[layer.tensor]
        assert layer.sqnr_db == pytest.approx(
            decibels(pair["float"][0], pair["post_qdq"][0]), abs=0.1
        )


@pytest.mark.parametrize(
    "form", ["lowered.onnx", "converted.xml", "operators.onnx", "dynamic.onnx"]
)
def test_other_forms_of_a_quantized_model(form: str, tmp_path: Path) -> None:
    path = tmp_path / form
    if form == "lowered.onnx":
        lowbit.lower(QUANTIZED, path)
    elif form == "converted.xml":
        lowbit.save(QUANTIZED, path)
    elif form == "operators.onnx":
        quantization.quantize_static(FLOAT, path, Reader(), quantization.QuantFormat.QOperator)
    else:
        quantization.quantize_dynamic(FLOAT, path, weight_type=quantization.QuantType.QUInt8)
    usual = {layer.name: layer for layer in lowbit.compare(FLOAT, QUANTIZED, INPUTS).layers}
    layers = lowbit.compare(FLOAT, path, INPUTS).layers
    assert {layer.name for layer in layers} == usual.keys()
    for layer in layers:
        assert layer.own_sqnr_db > 30
        assert 30 < layer.sqnr_db < 60
        if form in ("lowered.onnx", "converted.xml"):
            assert layer.sqnr_db == pytest.approx(usual[layer.name].sqnr_db, abs=0.1)
            if layer.position > 0:  # The images lie on the grid of the first.
                assert layer.own_sqnr_db == pytest.approx(usual[layer.name].own_sqnr_db, abs=0.5)


def products(*matrices, factor=None, unknown_after=None) -> lowbit.Model:
    builder = lowbit.Builder()
    x = builder.input("x", "f32", [32, 16])
    for index, matrix in enumerate(matrices):
        if factor is not None:
            x = builder.add("multiply", x, factor)
            x = builder.add("fake_quantize", x, -80.0, 80.0, -80.0, 80.0, levels=65536)
            matrix = matrix / factor[:, None]
        x = builder.add("matmul", x, matrix)
        if index == unknown_after:
            x = builder.add("opaque", x, type="Odd", results=[lowbit.TensorType("f32", [32, 16])])
    return builder.build({"y": x})


A, B, C = np.random.default_rng(0).standard_normal((3, 16, 16), np.float32) / 4


def test_a_layer_with_no_partner_is_listed(tmp_path: Path) -> None:
    lowbit.compare(products(A, B, C), products(A, C), report=tmp_path / "report.json")
    layers = json.loads((tmp_path / "report.json").read_text())["layers"]
    assert [(x["position"], x["note"]) for x in layers if x["partner"] is None] == [
        (1, "no partner in the quantized model")
    ]
    assert "no partner in the float model" in str(lowbit.compare(products(A), products(A, B)))


def test_a_smoothing_factor_is_no_error() -> None:
    smoothed = products(A, B, factor=np.linspace(0.5, 4, 16, dtype=np.float32))
    for layer in lowbit.compare(products(A, B), smoothed, {"x": np.vstack([B, C]) * 4}).layers:
        assert min(layer.own_sqnr_db, layer.sqnr_db, layer.activations_sqnr_db) > 50


def test_an_unknown_op_hides_only_the_layers_below_it() -> None:
    first, second = lowbit.compare(*[products(A, B, unknown_after=0)] * 2).layers
    assert (first.position, first.sqnr_db) == (0, np.inf)
    assert (second.sqnr_db, second.note) == (None, "it lies below an op that lowbit cannot run")


def test_a_report_spares_the_models(tmp_path: Path) -> None:
    lowbit.save(FLOAT, tmp_path / "float.onnx")
    (tmp_path / "report.json").symlink_to("float.onnx")
    with pytest.raises(ValueError, match="would overwrite"):
        lowbit.compare(tmp_path / "float.onnx", QUANTIZED, report=tmp_path / "report.json")
