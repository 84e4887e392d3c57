"""Compares results with those of ONNX Runtime with its optimizer off, allowing for ties."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import onnx
from onnx import TensorProto as T
from onnx import helper, numpy_helper
from runners import Array, Case, Runner, ort_runner


class Reference:
    """The right outputs of a case, and how far ties can move them."""

    def __init__(self, case: Case) -> None:
        self.case = case
        run = ort_runner(case.model.SerializeToString())
        self.outputs = [run(feed) for feed in case.feeds]
        self.half = any(t.data_type == T.FLOAT16 for t in case.model.graph.initializer)
        self.slacks: dict[tuple[float, int], list[list[Array]]] = {}

    def slack(self, steps: float, trials: int) -> list[list[Array]]:
        """How far each output moves when each quantizer's input moves by `steps` of its steps."""
        if (steps, trials) in self.slacks:
            return self.slacks[steps, trials]
        model = onnx.ModelProto()
        model.CopyFrom(self.case.model)
        constants = {t.name: t for t in model.graph.initializer}
        nodes, nudged = [], {}
        for node in model.graph.node:
            if node.op_type == "QuantizeLinear":
                x, scale, y = node.input[0], constants[node.input[1]], node.output[0]
                nudged[y + "_by"] = x, float(np.abs(numpy_helper.to_array(scale)).max())
                nudge = helper.make_tensor_value_info(y + "_by", scale.data_type, None)
                model.graph.input.append(nudge)
                nodes.append(helper.make_node("Add", [x, y + "_by"], [y + "_in"]))
                node.input[0] = y + "_in"
            nodes.append(onnx.NodeProto.FromString(node.SerializeToString()))
        model.graph.ClearField("node")
        model.graph.node.extend(nodes)
        run = ort_runner(model.SerializeToString())
        values = trace(self.case, [x for x, _ in nudged.values()])
        numbers = np.random.default_rng(0)
        slack = [[np.zeros(y.shape) for y in outputs] for outputs in self.outputs]
        for i, feed in enumerate(self.case.feeds):
            for trial in range(trials):
                nudges = {}
                for name, (x, step) in nudged.items():
                    value = values[x][i]
                    error = (3e-3 if self.half else 2e-6) * float(np.abs(value).max())
                    size = error + (0 if x in constants else steps * step)
                    signs = numbers.choice([-1, 1], value.shape if trial % 2 else ())
                    nudges[name] = np.asarray(signs * size, value.dtype)
                for k, y in enumerate(run(feed | nudges)):
                    moved = np.abs(y.astype(np.float64) - self.outputs[i][k])
                    slack[i][k] = np.maximum(slack[i][k], moved)
        self.slacks[steps, trials] = slack
        return slack

    def mismatch(self, load: Callable[[], Runner], steps: float) -> tuple[str, str] | None:
        """Returns the kind of the first difference that no tie explains, and its details."""
        try:
            run = load()
            results = [run(feed) for feed in self.case.feeds]
        except Exception as error:  # noqa: BLE001 - The runtimes share no exception type.
            return "error", " ".join(str(error).split())[:600]
        for i, outputs in enumerate(results):
            for k, (got, want) in enumerate(zip(outputs, self.outputs[i], strict=True)):
                where = f"sample {i}, {self.case.model.graph.output[k].name}"
                if (got.shape, got.dtype) != (want.shape, want.dtype):
                    return "type", f"{where}: {got.dtype}{got.shape}, not {want.dtype}{want.shape}"
                scale = max(1.0, float(np.abs(want.astype(np.float64)).max()))
                error = np.abs(got.astype(np.float64) - want)
                tolerance = (1e-2 if self.half else 1e-4) * scale
                wrong = ~(error <= tolerance)
                for trials in (8, 64):
                    if wrong.any():
                        wrong = ~(error <= tolerance + 2 * self.slack(steps, trials)[i][k])
                if wrong.any():
                    amount = f"by up to {error[wrong].max():.3g} of {scale:.3g}"
                    return "value", f"{where}: {wrong.sum()}/{wrong.size} off, {amount}"
        return None


def trace(case: Case, names: Sequence[str]) -> dict[str, list[Array]]:
    """Returns the samples of the named values."""
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    names = list(dict.fromkeys(names))
    if not names:
        return {}
    model.graph.ClearField("output")
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    run = ort_runner(model.SerializeToString())
    results = [run(feed) for feed in case.feeds]
    return {name: samples for name, *samples in zip(names, *results, strict=True)}
