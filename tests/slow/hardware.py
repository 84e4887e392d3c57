"""Checks the hand-off to hardware against FINN, hls4ml and qonnx, and prints the manual's figures.

    pip install finn-plus hls4ml
    python tests/slow/hardware.py build/bin/lowbit CHECK [MODEL.onnx...]

exact         `thresholds` leaves no float in each model, and passes `verify` with no allowed steps
demo          the same for the demo model, on the 10,000 test images of dataset-fashion-mnist
accumulators  the demo's accuracy from 24 accumulator bits down to 12
numpy         sums that wrap or saturate are those of NumPy, on seeded layers
finn          FINN makes hardware layers of the `finn` output, and a single dataflow partition
hls4ml        hls4ml converts the QONNX of a fixed-point MLP, and its C++ gives the same values
qonnx         `--dialect qonnx` gives the same values in qonnx's executor
speed         `finn` beside qonnx's cleanup and FINN's streamlining
costs         costs beside qonnx's inference_cost, and accumulators beside its range analysis
"""

import contextlib
import gzip
import io
import json
import logging
import os
import resource
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

DEMO = Path(__file__).parents[2] / "tools/demo/fashion_cnn.onnx"
DATA = Path("/usr/share/datasets/fashion-mnist")


def quietly(work: Callable[[], Any]) -> Any:
    with contextlib.redirect_stdout(io.StringIO()):
        return work()


def finn_steps() -> Any:
    from finn.util.settings import initialize_dummy_settings

    initialize_dummy_settings()
    import finn.xsi

    finn.xsi.SimEngine = None  # The steps import Vivado's simulator, but these do not use it.
    from finn.builder import build_dataflow_steps

    return build_dataflow_steps


def wrapped(path: Path) -> Any:
    from qonnx.core.modelwrapper import ModelWrapper

    return ModelWrapper(str(path))


def execute(model: Any, x: np.ndarray) -> np.ndarray:
    from qonnx.core.onnx_exec import execute_onnx

    return np.asarray(
        execute_onnx(model, {model.graph.input[0].name: x})[model.graph.output[0].name]
    )


def first_input(path: Path) -> tuple[str, list[int]]:
    """Its name and shape, with 1 for a dynamic batch."""
    value = onnx.load(path).graph.input[0]
    return value.name, [dim.dim_value or 1 for dim in value.type.tensor_type.shape.dim]


def fixed_point_mlp() -> onnx.ModelProto:
    """In QuantizeLinear and DequantizeLinear, with powers of two for scales."""
    random = np.random.default_rng(0)
    nodes: list[onnx.NodeProto] = []
    tensors: list[onnx.TensorProto] = []

    def constant(value: Any) -> str:
        tensors.append(numpy_helper.from_array(np.asarray(value), f"c{len(tensors)}"))
        return tensors[-1].name

    def add(op: str, *inputs: str) -> str:
        nodes.append(helper.make_node(op, inputs, [f"v{len(nodes)}"]))
        return str(nodes[-1].output[0])

    def stored(shape: tuple[int, ...]) -> str:
        codes = random.integers(-31, 32, shape, np.int8)
        return add("DequantizeLinear", constant(codes), constant(np.float32(1 / 32)))

    x = "x"
    for inputs, outputs, zero in ((16, 24, np.int8(0)), (24, 5, np.uint8(0))):
        grid = constant(np.float32(1 / 32)), constant(zero)
        x = add("DequantizeLinear", add("QuantizeLinear", x, *grid), *grid)
        x = add("Relu", add("Add", add("MatMul", x, stored((inputs, outputs))), stored((outputs,))))
    ports = [
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1, size])
        for name, size in (("x", 16), (x, 5))
    ]
    graph = helper.make_graph(nodes, "mlp", ports[:1], ports[1:], tensors)
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 13)])


def sum_bits_by_qonnx(model: Any) -> list[int | None]:
    """Its range of each layer's real results, for any input, in steps of the accumulator."""
    from qonnx.transformation.gemm_to_matmul import GemmToMatMul
    from qonnx.util.range_analysis import range_analysis

    def scale_of(name: str) -> np.ndarray:
        node = model.find_producer(name)
        if node.op_type not in ("Quant", "BipolarQuant"):
            return scale_of(node.input[0])
        return np.asarray(model.get_initializer(node.input[1]).ravel())

    model = model.transform(GemmToMatMul())
    for node in model.get_nodes_by_op_type("Conv"):
        del node.input[2:]  # The analysis takes no bias, and the sums hold none.
        # It also fails on some groups, so those get a full matrix.
        group = next(attribute for attribute in node.attribute if attribute.name == "group")
        if group.i > 1:
            name = model.find_producer(node.input[1]).input[0]
            weights = model.get_initializer(name)
            own = np.eye(group.i, dtype=np.float32).repeat(len(weights) // group.i, axis=0)
            full = own[:, :, None, None, None] * weights[:, None]
            full = full.reshape(len(weights), -1, *weights.shape[2:])
            model.set_initializer(name, full)
            model.set_tensor_shape(node.input[1], full.shape)
            group.i = 1
    ends = np.float32(-1e4), np.float32(1e4)
    ranges = range_analysis(model, irange=ends, report_mode="range")
    widths: list[int | None] = []
    for node in model.graph.node:
        if node.op_type in ("Conv", "MatMul") and node.output[0] not in ranges:
            widths.append(None)
        elif node.op_type in ("Conv", "MatMul"):
            step = scale_of(node.input[0]) * scale_of(node.input[1])
            low, high = (np.rint(np.array(end) / step) for end in ranges[node.output[0]])
            widths.append(int(max(-low.min() - 1, high.max())).bit_length() + 1)
    return widths


@dataclass
class Checker:
    program: str
    folder: Path

    def lowbit(self, *arguments: object) -> str:
        done = subprocess.run([self.program, *map(str, arguments)], capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def save(self, name: str, array: np.ndarray) -> Path:
        np.save(self.folder / name, array)
        return self.folder / f"{name}.npy"

    def run(self, model: Path, x: np.ndarray, *options: object) -> np.ndarray:
        with tempfile.TemporaryDirectory() as outputs:
            self.lowbit("run", model, "--input", self.save("x", x), "-o", outputs, *options)
            return np.asarray(np.load(next(Path(outputs).iterdir())))

    def test_set(self, batch: int) -> tuple[Path, Path]:
        images = gzip.decompress((DATA / "t10k-images-idx3-ubyte.gz").read_bytes())
        labels = gzip.decompress((DATA / "t10k-labels-idx1-ubyte.gz").read_bytes())
        pixels = np.frombuffer(images, np.uint8, offset=16).reshape(-1, batch, 1, 28, 28) / 255
        return (
            self.save("images", pixels.astype(np.float32)),
            self.save("labels", np.frombuffer(labels, np.uint8, offset=8)),
        )

    def check_exact(self, model: Path, *samples: object) -> None:
        for name in ("exact.lowbit", "exact.onnx"):
            out = self.folder / name
            said = self.lowbit(
                "lower", model, "-o", out, "--target=thresholds", "--require-integer"
            )
            assert "Lossy" not in said
            print(model.name, name, self.lowbit("verify", model, out, *samples).splitlines()[0])

    def check_demo(self) -> None:
        images, labels = self.test_set(100)
        self.check_exact(DEMO, "--input", images)
        for model in (DEMO, self.folder / "exact.lowbit"):
            print(
                model.name, self.lowbit("run", model, "--input", images, "--labels", labels), end=""
            )

    def check_accumulators(self) -> None:
        images, labels = self.test_set(20)
        profile, out = self.folder / "narrow.json", self.folder / "narrow.lowbit"
        for bits in range(24, 11, -1):
            for overflow in ("wrap", "saturate"):
                settings = {"base": "thresholds", "accumulator_bits": bits, "overflow": overflow}
                profile.write_text(json.dumps({"version": 1, "name": "narrow", **settings}))
                self.lowbit("lower", DEMO, "-o", out, "--target", profile)
                lines = self.lowbit("run", out, "--input", images, "--labels", labels).splitlines()
                overflows = [line.rsplit(": ", 1)[1].split()[0] for line in lines[1:]]
                print(bits, overflow, lines[0], "overflows:", *overflows, flush=True)

    def check_finn(self, source: Path) -> None:
        steps = finn_steps()
        from qonnx.transformation.change_batchsize import ChangeBatchSize

        # FINN builds for one sample at a time.
        single, out = self.folder / "single.onnx", self.folder / "finn.onnx"
        wrapped(source).transform(ChangeBatchSize(1)).save(str(single))
        self.lowbit("lower", single, "-o", out, "--target", "finn")
        x = np.random.default_rng(0).uniform(-1, 1, first_input(single)[1]).astype(np.float32)
        wanted = self.run(single, x)
        tolerance = 1e-4 * np.abs(wanted).max()
        np.testing.assert_allclose(execute(wrapped(out), x), wanted, atol=tolerance)
        # It must work both in place of FINN's first steps, and through them.
        for before in ([], [steps.step_tidy_up, steps.step_streamline]):
            model = wrapped(out)
            for step in [*before, steps.step_convert_to_hw]:
                model = quietly(lambda: step(model, self.finn_config()))  # noqa: B023
            np.testing.assert_allclose(execute(model, x), wanted, atol=tolerance)
            host = [node.op_type for node in model.graph.node if "fpgadataflow" not in node.domain]
            kept = quietly(lambda: steps.step_create_dataflow_partition(model, self.finn_config()))  # noqa: B023
            layers = [node.op_type for node in kept.graph.node]
            print(source.name, "hardware:", *layers, "| host:", *host)

    def finn_config(self) -> Any:
        from finn.builder.build_dataflow_config import DataflowBuildConfig

        os.environ["FINN_BUILD_DIR"] = str(self.folder)
        return DataflowBuildConfig(output_dir=str(self.folder), save_intermediate_models=False)

    def check_speed(self, source: Path) -> None:
        steps = finn_steps()

        def seconds_of_children() -> float:
            usage = resource.getrusage(resource.RUSAGE_CHILDREN)
            return usage.ru_utime + usage.ru_stime

        before = seconds_of_children()
        for _ in range(10):
            self.lowbit("lower", source, "-o", self.folder / "finn.onnx", "--target", "finn")
        ours = (seconds_of_children() - before) / 10
        start = time.process_time()
        model = wrapped(source)
        try:
            for step in (steps.step_qonnx_to_finn, steps.step_tidy_up, steps.step_streamline):
                model = step(model, self.finn_config())
        except Exception as error:  # noqa: BLE001
            print(f"{source.name}: {ours * 1000:.1f} ms; FINN fails: {str(error)[:100]}")
            return
        model.save(str(self.folder / "streamlined.onnx"))
        theirs = time.process_time() - start
        print(
            f"{source.name}: {ours * 1000:.1f} ms; FINN {theirs:.2f} s; {theirs / ours:.0f} times"
        )

    def check_qonnx(self, source: Path) -> None:
        from qonnx.transformation.infer_shapes import InferShapes

        name, shape = first_input(source)
        text, out = self.folder / "source.lowbit", self.folder / "qonnx.onnx"
        self.lowbit(
            "convert",
            source,
            "-o",
            text,
            "--input-shape",
            f"{name}={str(shape)[1:-1].replace(' ', '')}",
        )
        self.lowbit("convert", text, "-o", out, "--dialect", "qonnx")
        model = wrapped(out).transform(InferShapes())
        kinds = {node.op_type for node in model.graph.node}
        assert not kinds & {"QuantizeLinear", "DequantizeLinear", "Round"}, kinds
        x = np.random.default_rng(0).uniform(0, 1, shape).astype(np.float32)
        wanted = self.run(text, x)
        print(source.name, *sorted(kinds), f"off by {np.abs(execute(model, x) - wanted).max():.2g}")
        print(" ", self.lowbit("verify", text, out).splitlines()[0])

    def check_hls4ml(self) -> None:
        import hls4ml
        from qonnx.util.cleanup import cleanup_model

        source, out = self.folder / "fixed.onnx", self.folder / "fixed_qonnx.onnx"
        onnx.save(fixed_point_mlp(), source)
        self.lowbit("convert", source, "-o", out, "--dialect", "qonnx")
        model = cleanup_model(wrapped(out))
        config = quietly(
            lambda: hls4ml.utils.config_from_onnx_model(
                model, granularity="name", backend="Vitis", default_precision="fixed<32,12>"
            )
        )
        design = quietly(
            lambda: hls4ml.converters.convert_from_onnx_model(
                model, output_dir=str(self.folder / "hls"), backend="Vitis", hls_config=config
            )
        )
        quietly(design.compile)
        x = (np.random.default_rng(1).integers(-512, 512, (200, 16)) / 256).astype(np.float32)
        np.testing.assert_array_equal(design.predict(x), self.run(source, x))
        print("hls4ml:", *(layer.class_name for layer in design.get_layers()), "| the same values")

    def check_costs(self, source: Path) -> None:
        from qonnx.util.cleanup import cleanup_model
        from qonnx.util.inference_cost import inference_cost

        path = self.folder / "report.json"
        self.lowbit("explain", source, "--target", "thresholds", "--report", path)
        report = json.loads(path.read_text())
        cost = report["cost"]
        # qonnx knows the widths of Quant nodes alone.
        self.lowbit("convert", source, "-o", self.folder / "q.onnx", "--dialect", "qonnx")
        model = cleanup_model(wrapped(self.folder / "q.onnx"))
        theirs = quietly(lambda: inference_cost(model, discount_sparsity=False))["total_cost"]
        print(source.name)
        for ours, key in (
            ("macs", "macs"),
            ("bit_operations", "bops"),
            ("weight_bits", "mem_w_bits"),
        ):
            print(f"  {ours}: {cost[ours]}; qonnx {theirs[f'total_{key}']:.0f}")
        print(
            "  widths:",
            *(
                f"{w['input']['type']}x{w['weights']['type']}"
                for w in (layer["widths"] for layer in report["layers"])
            ),
        )
        print("  qonnx: ", *(key[7:] for key in theirs if key.startswith("op_mac_")))
        widths = quietly(lambda: sum_bits_by_qonnx(model))
        print("  sum bits:", *(layer["sums"]["bits"] for layer in report["layers"]))
        print("  qonnx:   ", *widths)

    def check_numpy(self) -> None:
        random = np.random.default_rng(0)
        for _ in range(200):
            bits, wraps = int(random.integers(4, 40)), bool(random.integers(2))
            rows, depth, columns = (int(n) for n in random.integers(1, (4, 150, 40)))
            most = int(random.choice([2, 16, 128, 32768]))
            x = random.integers(-most, most, (rows, depth), np.int16)
            weights = random.integers(-most, most, (depth, columns))
            half = 1 << bits - 1
            sums = np.zeros((rows, columns), np.int64)
            for k in range(depth):
                sums += np.outer(x[:, k], weights[k])
                sums = (sums + half) % (2 * half) - half if wraps else sums.clip(-half, half - 1)
            literal = f"i16[{depth},{columns}]{{{', '.join(map(str, weights.ravel()))}}}"
            attributes = f"type=i64, bits={bits}, overflow={'wrap' if wraps else 'saturate'}"
            (model := self.folder / "layer.lowbit").write_text(
                f"lowbit 1\ngraph(%x: i16[{rows},{depth}]) {{\n"
                f"  %y = narrow_matmul(%x, {literal}) {{{attributes}}}\n  return %y\n}}\n"
            )
            np.testing.assert_array_equal(self.run(model, x), sums)
        print("200 layers agree with NumPy")


def main() -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    program, name, *models = sys.argv[1:]
    with tempfile.TemporaryDirectory() as folder:
        check = getattr(Checker(str(Path(program).resolve()), Path(folder)), f"check_{name}")
        for arguments in [[Path(model)] for model in models] or [[]]:
            check(*arguments)


if __name__ == "__main__":
    main()
