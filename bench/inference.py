"""Times lowered models beside their originals, on one thread and otherwise default settings.

An ONNX model runs in ONNX Runtime, and an IR in OpenVINO. Each figure is a speed-up.
"""

import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path

import measure
import numpy as np

TARGETS = {".onnx": ("onnx", "onnxruntime-fast"), ".xml": ("openvino", "openvino-fast")}


def load(model: Path, seed: int) -> Callable[[], object]:
    if model.suffix == ".onnx":
        return measure.inference(model, optimize=True, seed=seed, threads=1)
    import openvino

    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1}
    compiled = openvino.Core().compile_model(model, "CPU", settings)
    random = np.random.default_rng(seed)
    inputs = [
        random.uniform(0, 255, list(port.shape)).astype(port.element_type.to_dtype())
        for port in compiled.inputs
    ]
    request = compiled.create_infer_request()
    return lambda: request.infer(inputs)


def best_milliseconds(run: Callable[[], object]) -> float:
    times = [measure.milliseconds(run)]
    while sum(times) < 50:
        times.append(measure.milliseconds(run))
    return min(times)


def main() -> None:
    parser = measure.options(__doc__)
    demo = Path(__file__).parent.parent / "tools/demo/fashion_cnn.onnx"
    parser.add_argument("models", nargs="*", type=Path, default=[demo], help="of one format")
    options = parser.parse_args()
    targets = TARGETS[options.models[0].suffix]
    measure.print_header("model", "original, ms", *(f"`{target}`" for target in targets))
    rows = []
    for model in options.models:
        with tempfile.TemporaryDirectory() as scratch:
            lowered = [Path(scratch, target + model.suffix) for target in targets]
            for target, path in zip(targets, lowered, strict=True):
                measure.run(options.lowbit, "lower", model, "-o", path, "--target", target)
            runs = [load(path, options.seed) for path in (model, *lowered)]
            turns = [[best_milliseconds(run) for run in runs] for _ in range(options.rounds)]
        original, *others = (min(column) for column in zip(*turns, strict=True))
        rows.append([original / time for time in others])
        measure.print_row(model.stem, f"{original:.2f}", *(f"{gain:.2f}" for gain in rows[-1]))
    means = (statistics.geometric_mean(column) for column in zip(*rows, strict=True))
    measure.print_row("geometric mean", "", *(f"{mean:.2f}" for mean in means))


if __name__ == "__main__":
    main()
