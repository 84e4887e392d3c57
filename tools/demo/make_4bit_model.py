"""Trains fashion_mlp_w4a4.onnx, with 4-bit weights and activations, and prints its accuracy.

    python tools/demo/make_4bit_model.py

It needs NumPy, onnx and Debian's dataset-fashion-mnist.
"""

import gzip
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

DATA = Path("/usr/share/datasets/fashion-mnist")
HIDDEN = 32
INPUT_SCALE = np.float32(1 / 15)
HIDDEN_SCALE = np.float32(0.7)
EPOCHS = 8
BATCH = 200


def load(part: str) -> tuple[np.ndarray, np.ndarray]:
    images = gzip.decompress((DATA / f"{part}-images-idx3-ubyte.gz").read_bytes())
    labels = gzip.decompress((DATA / f"{part}-labels-idx1-ubyte.gz").read_bytes())
    pixels = np.frombuffer(images, np.uint8, offset=16).reshape(-1, 784) / np.float32(255)
    return on_grid(pixels, INPUT_SCALE), np.frombuffer(labels, np.uint8, offset=8)


def on_grid(x: np.ndarray, scale: np.float32) -> np.ndarray:
    return np.asarray(np.clip(np.rint(x / scale), 0, 15) * scale)


def codes_and_scales(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    scales = np.abs(weights).max(axis=0) / 7
    return np.rint(weights / scales), scales


def forward(x: np.ndarray, parameters: list[np.ndarray]) -> tuple[np.ndarray, ...]:
    first, second = (np.multiply(*codes_and_scales(weights)) for weights in parameters[::2])
    sums = x @ first + parameters[1]
    hidden = on_grid(sums, HIDDEN_SCALE)
    return hidden @ second + parameters[3], hidden, sums, second


def train(images: np.ndarray, labels: np.ndarray) -> list[np.ndarray]:
    """Descends with momentum. Gradients pass straight through each rounding."""
    random = np.random.default_rng(0)
    shapes = [(784, HIDDEN), (HIDDEN,), (HIDDEN, 10), (10,)]
    parameters = [0.05 * random.standard_normal(shape, np.float32) for shape in shapes]
    speeds = [np.zeros_like(parameter) for parameter in parameters]
    for epoch in range(EPOCHS):
        for rows in random.permutation(len(images)).reshape(-1, BATCH):
            scores, hidden, sums, second = forward(images[rows], parameters)
            odds = np.exp(scores - scores.max(axis=1, keepdims=True))
            error = (odds / odds.sum(axis=1, keepdims=True) - np.eye(10)[labels[rows]]) / BATCH
            back = error @ second.T * ((sums > 0) & (sums < 15 * HIDDEN_SCALE))
            slopes = [images[rows].T @ back, back.sum(axis=0), hidden.T @ error, error.sum(axis=0)]
            for parameter, speed, slope in zip(parameters, speeds, slopes, strict=True):
                speed[:] = 0.9 * speed + slope
                parameter -= 0.08 * (1 - epoch / EPOCHS) * speed
    return parameters


def to_onnx(parameters: list[np.ndarray]) -> onnx.ModelProto:
    nodes = [helper.make_node("Flatten", ["image"], ["dense1.input"])]
    tensors = [helper.make_tensor("zero", TensorProto.UINT4, [], [0])]
    layers = [("dense1", INPUT_SCALE, "dense2.input"), ("dense2", HIDDEN_SCALE, "logits")]
    for index, (name, scale, result) in enumerate(layers):
        codes, scales = codes_and_scales(parameters[2 * index])
        whole = codes.astype(int).ravel().tolist()
        tensors += [
            helper.make_tensor(f"{name}.codes", TensorProto.INT4, codes.shape, whole),
            numpy_helper.from_array(scales, f"{name}.scales"),
            numpy_helper.from_array(np.array(scale), f"{name}.step"),
            numpy_helper.from_array(parameters[2 * index + 1], f"{name}.bias"),
        ]
        grid = [f"{name}.step", "zero"]
        nodes += [
            helper.make_node("QuantizeLinear", [f"{name}.input", *grid], [f"{name}.q"]),
            helper.make_node("DequantizeLinear", [f"{name}.q", *grid], [f"{name}.x"]),
            helper.make_node(
                "DequantizeLinear", [f"{name}.codes", f"{name}.scales"], [f"{name}.w"]
            ),
            helper.make_node("MatMul", [f"{name}.x", f"{name}.w"], [f"{name}.sums"], name),
            helper.make_node("Add", [f"{name}.sums", f"{name}.bias"], [result]),
        ]
    image = helper.make_tensor_value_info("image", TensorProto.FLOAT, ["N", 1, 28, 28])
    logits = helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["N", 10])
    graph = helper.make_graph(nodes, "fashion_mlp_w4a4", [image], [logits], tensors)
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])


def main() -> None:
    parameters = train(*load("train"))
    onnx.save(to_onnx(parameters), Path(__file__).with_name("fashion_mlp_w4a4.onnx"))
    images, labels = load("t10k")
    print(f"{np.mean(forward(images, parameters)[0].argmax(axis=1) == labels):.2%}")


if __name__ == "__main__":
    main()
