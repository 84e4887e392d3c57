"""Exports hand-written quantizers from PyTorch, with both of its exporters, and lowers them.

    python tests/slow/written_quantizers.py build/bin/lowbit [--keep FOLDER] [NAME...]

Both layers of each model must become integer for `generic`. The files for `generic`, `onnx` and
`openvino` must pass `verify`, and the last two must be as close to PyTorch as the export is.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

sys.path.append(str(Path(__file__).parents[1] / "runtimes"))
from runners import openvino_runner, ort_runner

Quantizer = Callable[[Tensor], Tensor]
WIDTH = 64
GROUP = 16


def through(x: Tensor, q: Tensor) -> Tensor:
    return x + (q - x).detach()


def largest(x: Tensor) -> Tensor:
    return x.abs().amax(-1, keepdim=True).clamp(min=1e-5)


def absmax(x: Tensor, top: int = 127) -> Tensor:
    scale = largest(x) / top
    return (x / scale).round() * scale


def bitnet(x: Tensor) -> Tensor:
    gain = 127.0 / x.abs().max(dim=-1, keepdim=True).values.clamp(min=1e-5)
    return through(x, (x * gain).round().clamp(-128, 127) / gain)


def ternary(w: Tensor) -> Tensor:
    gain = 1.0 / w.abs().mean().clamp(min=1e-5)
    return through(w, (w * gain).round().clamp(-1, 1) / gain)


def asymmetric(x: Tensor, top: int = 15) -> Tensor:
    low, high = x.amin(-1, keepdim=True), x.amax(-1, keepdim=True)
    scale = (high - low).clamp(min=1e-5) / top
    zero = (-(low / scale).round()).clamp(0, top)
    return (((x / scale).round() + zero).clamp(0, top) - zero) * scale


def min_max(x: Tensor) -> Tensor:
    low = x.amin(-1, keepdim=True)
    scale = (x.amax(-1, keepdim=True) - low).clamp(min=1e-5) / 15
    return ((x - low) / scale).round() * scale + low


def per_tensor(x: Tensor) -> Tensor:
    scale = x.abs().max() / 127
    return (x / scale).round().clamp(-127, 127).to(torch.int8).float() * scale


def mx_int8(x: Tensor) -> Tensor:
    scale = 2 ** (largest(x).log2().floor() - 6)
    return (x / scale).round().clamp(-127, 127) * scale


def grouped(quantizer: Quantizer) -> Quantizer:
    return lambda x: quantizer(x.unflatten(-1, (WIDTH // GROUP, GROUP))).flatten(-2)


def in_rows(quantizer: Quantizer, length: int) -> Quantizer:
    return lambda x: quantizer(x.reshape(-1, length)).reshape(x.shape)


def lsq(x: Tensor, scale: float = 0.0431) -> Tensor:
    steps = (x / scale).clamp(-8, 7)
    return through(steps, steps.round()) * scale


def pact(x: Tensor, top: float = 2.5) -> Tensor:
    clipped = 0.5 * (x.abs() - (x - top).abs() + top)
    return (clipped * 15 / top).round() * top / 15


def dorefa_weights(w: Tensor) -> Tensor:
    unit = w.tanh() / (2 * w.tanh().abs().max()) + 0.5
    return 2 * (unit * 15).round() / 15 - 1


def binary(x: Tensor) -> Tensor:
    return through(x.clamp(-1, 1), x.sign())


def w4(w: Tensor) -> Tensor:
    return absmax(w, 7)


# Of the activations, and of the weights.
METHODS: dict[str, tuple[Quantizer, Quantizer]] = {
    "lsq": (lambda x: lsq(x, 0.31), lsq),
    "pact": (pact, dorefa_weights),
    "dorefa": (lambda x: (x.clamp(0, 1) * 3).round() / 3, dorefa_weights),
    "fixed_point": (lambda x: ((x * 16 + 0.5).floor() / 16).clamp(-8.0, 7.9375), w4),
    "half": (lambda x: ((x / 0.05).half().round().clamp(-128, 127) * 0.0625).float(), w4),
    "xnor": (binary, lambda w: binary(w) * w.abs().mean(-1, keepdim=True)),
    "two_levels": (lambda x: torch.where(x >= 0, 0.7, -0.7), lambda w: (w > 0) * 0.2 - 0.1),
    "per_tensor": (per_tensor, per_tensor),
    "per_token": (absmax, absmax),
    "flat_tokens": (in_rows(absmax, WIDTH), absmax),
    "bitnet": (bitnet, ternary),
    "asymmetric": (asymmetric, asymmetric),
    "min_max": (min_max, min_max),
    "w4a8": (absmax, in_rows(asymmetric, GROUP)),
    "groups": (in_rows(asymmetric, GROUP), grouped(min_max)),
    "mx_int8": (grouped(mx_int8), grouped(mx_int8)),
}


class Network(torch.nn.Module):
    def __init__(self, method: str) -> None:
        super().__init__()
        self.activations, self.weights = METHODS[method]
        self.layers = torch.nn.ModuleList(torch.nn.Linear(WIDTH, WIDTH) for _ in range(2))

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            weights = self.weights(layer.weight)
            x = torch.nn.functional.linear(self.activations(x), weights, layer.bias).tanh()
        return x


def export(network: Network, x: Tensor, path: Path, dynamo: bool) -> None:
    axes = {0: "batch", 1: "tokens"}
    dynamic = {"dynamic_shapes": [axes]} if dynamo else {"dynamic_axes": {"x": axes}}
    torch.onnx.export(
        network, (x,), path, input_names=["x"], dynamo=dynamo, verbose=False, **dynamic
    )


def check(lowbit: str, model: Path, x: np.ndarray, expected: np.ndarray) -> list[str]:
    faults = []
    report = model.with_suffix(".json")
    for suffix, runner in ((".lowbit", None), (".onnx", ort_runner), (".xml", openvino_runner)):
        out = model.with_name(f"{model.stem}_int{suffix}")
        command = [lowbit, "lower", str(model), "-o", str(out), "--verify", "--report", str(report)]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode != 0:
            faults.append(f"{suffix}: {done.stdout}{done.stderr}")
        elif runner is None:
            if json.loads(report.read_text())["integer_layers"] != 2:
                faults.append(done.stdout)
        else:
            # One code at a tie changes its own token. OpenVINO skips casts to f16 in any file.
            before, after = (
                (np.abs(runner(str(path), True)({"x": x})[0] - expected) < 1e-3).all(-1).mean()
                for path in (model, out)
            )
            if after < before - 0.1:
                faults.append(f"{suffix}: {after:.0%} of the tokens are right, not {before:.0%}")
    return faults


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lowbit")
    parser.add_argument("names", nargs="*", default=list(METHODS))
    parser.add_argument(
        "--keep", type=Path, help="a folder for the files; exports in it are reused"
    )
    arguments = parser.parse_intermixed_args()
    held = 0
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        for name in arguments.names:
            torch.manual_seed(1)
            network, x = Network(name).eval(), torch.randn(3, 10, WIDTH)
            for exporter in ("legacy", "dynamo"):
                model = (arguments.keep or Path(scratch)) / f"{name}_{exporter}.onnx"
                if not model.exists():
                    export(network, x, model, exporter == "dynamo")
                faults = check(arguments.lowbit, model, x.numpy(), network(x).numpy())
                held += not faults
                print(f"{model.stem}:", "\n".join(faults) or "holds", flush=True)
    print(f"{held}/{2 * len(arguments.names)} models hold")
    return int(held < 2 * len(arguments.names))


if __name__ == "__main__":
    sys.exit(main())
