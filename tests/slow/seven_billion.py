"""Lowers, explains and converts a generated decoder of 7 billion 4-bit weights in groups.

usage: seven_billion.py LOWBIT [LAYERS]

The model has the sizes of Llama 2 7B, in ONNX Runtime's fused ops. Each command may use 1 GiB
beyond the files that it maps, and 1.5 times the time of `cp`. Needs 12 GB on disk.
"""

import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper

WIDTH, INNER, WORDS, HEADS, GROUP = 4096, 11008, 32000, 32, 128
LAYERS = 33  # Llama has 32, and just under 7 billion weights.
MEMORY_LIMIT = 1 << 30
ROUNDS = 3


class Decoder:
    def __init__(self, path: Path) -> None:
        self.data = path.with_name(f"{path.name}.data").open("wb")
        self.random = np.random.default_rng(0)
        self.nodes: list[onnx.NodeProto] = []
        self.tensors: list[TensorProto] = []
        self.weights = 0

    def constant(self, values: np.ndarray) -> str:
        element = helper.np_dtype_to_tensor_dtype(values.dtype)
        tensor = TensorProto(name=f"c{len(self.tensors)}", data_type=element, dims=values.shape)
        tensor.data_location = TensorProto.EXTERNAL
        place = {"location": Path(self.data.name).name, "offset": self.data.tell()}
        for key, value in (place | {"length": values.nbytes}).items():
            tensor.external_data.add(key=key, value=str(value))
        self.data.write(values.data)
        self.tensors.append(tensor)
        return tensor.name

    def codes(self, *shape: int) -> str:
        words = self.random.bit_generator.random_raw(-(-np.prod(shape) // 8))
        return self.constant(words.view(np.uint8)[: np.prod(shape)].reshape(shape))

    def reals(self, *shape: int) -> str:
        return self.constant(self.random.random(shape, np.float32) / 100)

    def op(self, kind: str, *inputs: str, more: tuple[str, ...] = (), **attributes: Any) -> str:
        name = f"{kind}_{len(self.nodes)}"
        domain = "" if kind in ("Add", "Mul", "SimplifiedLayerNormalization") else "com.microsoft"
        self.nodes.append(
            helper.make_node(kind, inputs, [name, *more], name, None, domain, **attributes)
        )
        return name

    def linear(self, x: str, columns: int, rows: int) -> str:
        self.weights += rows * columns
        groups = columns // GROUP
        stored = (
            self.codes(rows, groups, GROUP // 2),
            self.reals(rows, groups),
            self.codes(rows, groups // 2),
        )
        return self.op("MatMulNBits", x, *stored, K=columns, N=rows, block_size=GROUP)

    def layer(self, x: str, index: int, angles: list[str]) -> str:
        normal = self.op("SimplifiedLayerNormalization", x, self.reals(WIDTH))
        inputs = [self.linear(normal, WIDTH, WIDTH) for _ in range(3)]
        inputs += [f"past_key{index}", f"past_value{index}", "last", "total", *angles]
        present = (f"present_key{index}", f"present_value{index}")
        heads = {"num_heads": HEADS, "kv_num_heads": HEADS, "do_rotary": 1}
        attended = self.op("GroupQueryAttention", *inputs, more=present, **heads)
        x = self.op("Add", x, self.linear(attended, WIDTH, WIDTH))
        normal = self.op("SimplifiedLayerNormalization", x, self.reals(WIDTH))
        gate = self.op("QuickGelu", self.linear(normal, WIDTH, INNER), alpha=1.0)
        inner = self.op("Mul", gate, self.linear(normal, WIDTH, INNER))
        return self.op("Add", x, self.linear(inner, INNER, WIDTH))


def write_model(path: Path, layers: int) -> int:
    """Returns the number of weights."""
    model = Decoder(path)
    table = model.codes(WORDS, WIDTH // 2), "words", model.reals(WORDS, WIDTH // GROUP)
    x = model.op("GatherBlockQuantized", *table, block_size=GROUP)
    angles = [model.reals(2048, WIDTH // HEADS // 2) for _ in range(2)]
    for index in range(layers):
        x = model.layer(x, index, angles)
    logits = model.linear(x, WIDTH, WORDS)
    model.data.close()

    declare = helper.make_tensor_value_info
    inputs = [declare("words", TensorProto.INT64, ["batch", "tokens"])]
    inputs += [
        declare("last", TensorProto.INT32, ["batch"]),
        declare("total", TensorProto.INT32, []),
    ]
    outputs = [declare(logits, TensorProto.FLOAT, ["batch", "tokens", WORDS])]
    for part in (f"{kind}{index}" for index in range(layers) for kind in ("key", "value")):
        for ports, when in ((inputs, "past"), (outputs, "present")):
            ports.append(
                declare(f"{when}_{part}", TensorProto.FLOAT, ["batch", HEADS, when, WIDTH // HEADS])
            )
    graph = helper.make_graph(model.nodes, "decoder", inputs, outputs, model.tensors)
    imports = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    path.write_bytes(
        helper.make_model(graph, opset_imports=imports, ir_version=10).SerializeToString()
    )
    return model.weights + WORDS * WIDTH


def seconds(command: list[Any], folder: Path) -> float:
    """Runs a command that writes into `folder`, which it finds empty."""
    for file in folder.iterdir():
        file.unlink()
    start = time.perf_counter()
    subprocess.run(
        command,
        check=True,
        stdout=subprocess.DEVNULL,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_LIMIT, MEMORY_LIMIT)),
    )
    return time.perf_counter() - start


def main() -> int:
    lowbit, worst = sys.argv[1], 0.0
    with tempfile.TemporaryDirectory() as scratch:
        folders = [Path(scratch) / name for name in ("source", "out")]
        for folder in folders:
            folder.mkdir()
        source, out = folders
        count = write_model(source / "model.onnx", int(sys.argv[2]) if sys.argv[2:] else LAYERS)
        print(f"{count / 1e9:.2f} billion weights")
        # Each form is the source of the next.
        forms = {"MatMulNBits": ".onnx", "IR": ".xml", "blocked DequantizeLinear": ".onnx"}
        for form, suffix in forms.items():
            os.sync()
            model, other = source / f"model{suffix}", ".xml" if suffix == ".onnx" else ".onnx"
            commands: dict[str, list[Any]] = {
                "cp": ["cp", "--reflink=never", *source.iterdir(), out],
                "explain": [lowbit, "explain", model],
                f"lower to {suffix}": [lowbit, "lower", model, "-o", out / model.name],
                f"lower to {other}": [lowbit, "lower", model, "-o", out / f"model{other}"],
                f"convert to {other}": [lowbit, "convert", model, "-o", out / f"model{other}"],
            }
            rounds = [
                [seconds(command, out) for command in commands.values()] for _ in range(ROUNDS)
            ]
            copy, *others = np.min(rounds, axis=0)
            size = sum(file.stat().st_size for file in source.iterdir())
            ratios = (
                f"{name} {t / copy:.2f}" for name, t in zip(list(commands)[1:], others, strict=True)
            )
            print(f"{form}, {size / 1e9:.2f} GB, cp {copy:.2f} s:", ", ".join(ratios), flush=True)
            worst = max(worst, max(others) / copy)
            source, out = out, source
    return int(worst > 1.5)


if __name__ == "__main__":
    sys.exit(main())
