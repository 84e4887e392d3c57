"""Checks lowbit against the backend node tests that ship in the onnx package.

usage: onnx_node_tests.py LOWBIT [GLOB]

Each model is tried as it is, and with its inputs turned into initializers. It must survive
`convert` with the same values. If lowbit maps all its ops, the inferred shapes and `lowbit run`
must match too. A model in an old operator set must also survive being raised.
"""

import re
import subprocess
import sys
import tempfile
import warnings
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
from onnx import TensorProto, helper, numpy_helper
from onnx.backend.test.case.node import collect_testcases
from onnx.backend.test.case.test_case import TestCase
from onnx.reference import ReferenceEvaluator

INT4_OPSET = 21
NO_RUNTIME = "no runtime"
# These are reported and not counted as faults. docs/formats.md says more.
DISPUTED = {
    "test_averagepool_3d_*_include_pad_is_1_ceil_mode_is_True": "expects the overhang to count",
    "test_logsoftmax_small_*_float16_*_expanded*": "expects f16 ops not to round",
    "test_attention_4d_*_bf16*": "expects the reference's own bf16 arithmetic",
    "test_flexattention_*": "the reference hides outer constants from a body",
}
Runtime = Callable[[onnx.ModelProto, dict[str, Any]], list[Any]]


class Mismatch(Exception):
    pass


@dataclass
class Case:
    model: onnx.ModelProto
    feeds: dict[str, Any]
    expected: list[Any]


def as_array(value: Any) -> Any:
    if isinstance(value, TensorProto):
        return numpy_helper.to_array(value)
    if isinstance(value, list):
        return [as_array(element) for element in value]
    return None if value is None else np.asarray(value)


def load_case(test: TestCase) -> Case:
    assert test.model is not None and test.data_sets is not None
    inputs, outputs = test.data_sets[0]
    names = [value.name for value in test.model.graph.input]
    feeds = dict(zip(names, map(as_array, inputs), strict=True))
    return Case(test.model, feeds, [as_array(value) for value in outputs])


def copy_of(model: onnx.ModelProto) -> onnx.ModelProto:
    return onnx.ModelProto.FromString(model.SerializeToString())


def with_constant_inputs(case: Case) -> Case:
    model = copy_of(case.model)
    tensors = {v.name for v in model.graph.input if v.type.HasField("tensor_type")}
    for name in sorted(tensors):
        model.graph.initializer.append(numpy_helper.from_array(case.feeds[name], name))
    return Case(model, {k: v for k, v in case.feeds.items() if k not in tensors}, case.expected)


def without_statistics(case: Case) -> Case:
    """LayerNormalization as inference uses it. Its tests also ask for the mean and deviation."""
    if [node.op_type for node in case.model.graph.node] != ["LayerNormalization"]:
        return case
    model = copy_of(case.model)
    del model.graph.node[0].output[1:], model.graph.output[1:]
    return Case(model, case.feeds, case.expected[:1])


def with_newer_op(case: Case) -> Case:
    """Adds an output that only a recent operator set can compute."""
    model = copy_of(case.model)
    model.graph.initializer.extend(
        [
            helper.make_tensor("extra_codes", TensorProto.INT4, [2], [1, -2]),
            helper.make_tensor("extra_scale", TensorProto.FLOAT, [], [2]),
        ]
    )
    inputs = ["extra_codes", "extra_scale"]
    node = helper.make_node("DequantizeLinear", inputs, ["extra"], domain="com.microsoft")
    model.graph.node.append(node)
    model.graph.output.append(helper.make_tensor_value_info("extra", TensorProto.FLOAT, [2]))
    return Case(model, case.feeds, [*case.expected, np.array([2, -4], np.float32)])


def run_onnxruntime(model: onnx.ModelProto, feeds: dict[str, Any]) -> list[Any]:
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    return list(ort.InferenceSession(model.SerializeToString(), options).run(None, feeds))


def run_reference(model: onnx.ModelProto, feeds: dict[str, Any]) -> list[Any]:
    return list(ReferenceEvaluator(model).run(None, feeds))


def same(found: Any, wanted: Any) -> bool:
    if isinstance(wanted, list):
        return len(found) == len(wanted) and all(map(same, found, wanted))
    if wanted is None or wanted.dtype.kind in "OSU":
        return bool(np.array_equal(found, wanted))
    if np.shape(found) != wanted.shape:
        return False
    tolerance = {"bfloat16": 1e-2, "float16": 2e-3}.get(wanted.dtype.name, 1e-3)
    if np.issubdtype(wanted.dtype, np.integer):
        return bool(np.array_equal(found, wanted))
    a, b = np.asarray(found).astype(np.float64), wanted.astype(np.float64)
    return bool(np.allclose(a, b, rtol=tolerance, atol=1e-6, equal_nan=True))


def fault(runtime: Runtime, model: onnx.ModelProto, case: Case) -> str | None:
    try:
        return None if same(runtime(model, case.feeds), case.expected) else "other values"
    except Exception as error:  # noqa: BLE001 (A runtime refuses in many ways.)
        return str(error)


def passes_checker(model: onnx.ModelProto) -> bool:
    try:
        onnx.checker.check_model(model, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
        return False
    return True


class Suite:
    def __init__(self, lowbit: str, scratch: Path) -> None:
        self.program = lowbit
        self.scratch = scratch
        self.counts: Counter[str] = Counter()
        self.mapped_ops: set[str] = set()

    def lowbit(self, command: str, model: onnx.ModelProto, out: str, *flags: str) -> str:
        onnx.save(model, source := self.scratch / "in.onnx")
        words = [self.program, command, str(source), "-o", str(self.scratch / out), *flags]
        done = subprocess.run(words, capture_output=True, text=True, check=False)
        if done.returncode:
            raise Mismatch(f"{command}: exit {done.returncode}: {done.stderr}")
        return done.stdout

    def convert(self, model: onnx.ModelProto) -> onnx.ModelProto:
        self.lowbit("convert", model, "out.onnx")
        return onnx.load(self.scratch / "out.onnx")

    def check_convert(self, case: Case, original: Case) -> str:
        """Names the runtime that vouches for the result: the first that gets the original right."""
        converted = self.convert(case.model)
        if passes_checker(original.model):
            onnx.checker.check_model(converted, full_check=True)
        for name, runtime in (("ONNX Runtime", run_onnxruntime), ("reference", run_reference)):
            problem = fault(runtime, converted, case)
            if problem is None:
                return name
            if fault(runtime, original.model, original) is None:
                raise Mismatch(f"after convert, {name} gives {problem}")
        return NO_RUNTIME

    def is_mapped(self, case: Case) -> bool:
        self.lowbit("convert", case.model, "out.lowbit")
        values = [*case.feeds.values(), *case.expected]
        numeric = all(isinstance(v, np.ndarray) and v.dtype.kind != "O" for v in values)
        return numeric and "opaque(" not in (self.scratch / "out.lowbit").read_text()

    def check_inference(self, case: Case) -> None:
        model = copy_of(case.model)
        del model.graph.value_info[:]
        for output in model.graph.output:
            output.ClearField("type")
        for output, wanted in zip(self.convert(model).graph.output, case.expected, strict=True):
            found = output.type.tensor_type
            dims = [d.dim_value if d.HasField("dim_value") else None for d in found.shape.dim]
            fits = len(dims) == wanted.ndim and all(
                dim in (None, extent) for dim, extent in zip(dims, wanted.shape, strict=True)
            )
            elements = (0, helper.np_dtype_to_tensor_dtype(wanted.dtype))
            if found.elem_type not in elements or (found.HasField("shape") and not fits):
                raise Mismatch(f"{output.name} is inferred as type {found.elem_type} {dims}")

    def check_run(self, case: Case) -> None:
        if any(value.dtype.isbuiltin != 1 for value in case.feeds.values()):
            return  # An .npy file cannot hold it. The model with constant inputs covers it.
        flags = []
        for index, (name, value) in enumerate(case.feeds.items()):
            np.save(path := self.scratch / f"{index}.npy", value)
            flags += ["--input", f"{name}={path}"]
        listing = self.lowbit("run", case.model, "outputs", *flags)
        paths = dict(re.findall(r"^(.*): \S+ in (.*)$", listing, re.MULTILINE))
        for output, wanted in zip(case.model.graph.output, case.expected, strict=True):
            if not same(np.load(paths[output.name]), wanted):
                raise Mismatch(f"lowbit run gives other values for {output.name}")

    def check_raising(self, case: Case) -> None:
        if not any(o.domain == "" and o.version < INT4_OPSET for o in case.model.opset_import):
            return
        try:
            self.check_convert(with_newer_op(case), case)
            self.counts["raised to a newer operator set"] += 1
        except Mismatch as error:
            if "cannot convert this" not in str(error):
                raise Mismatch(f"raised: {error}") from error
            self.counts["refused to be raised"] += 1

    def check(self, case: Case) -> None:
        runtime = self.check_convert(case, case)
        self.counts[f"converted, values checked by {runtime}"] += 1
        if runtime == NO_RUNTIME:
            print(f"{case.model.graph.name}: no runtime gets the original right")
        constant = with_constant_inputs(case)
        self.check_convert(constant, constant)
        self.check_raising(case)
        mapped = list(filter(self.is_mapped, map(without_statistics, (case, constant))))
        for variant in mapped:
            self.check_inference(variant)
            self.check_run(variant)
        if mapped:
            self.counts["all ops mapped, shapes and lowbit run checked"] += 1
            self.mapped_ops.update(node.op_type for node in case.model.graph.node)


def main() -> int:
    warnings.simplefilter("ignore")
    pattern = sys.argv[2] if len(sys.argv) > 2 else "*"
    tests = [test for test in collect_testcases() if fnmatch(test.name, pattern)]
    failures = 0
    disputed: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as scratch:
        suite = Suite(sys.argv[1], Path(scratch))
        for test in tests:
            try:
                suite.check(load_case(test))
            except Exception as error:  # noqa: BLE001 (Whatever goes wrong is this case's verdict.)
                reason = next(
                    (why for glob, why in DISPUTED.items() if fnmatch(test.name, glob)), None
                )
                if reason and re.search("other values|Unable to find input", str(error)):
                    disputed[reason] += 1
                    continue
                failures += 1
                print(f"{test.name}: {' '.join(str(error).split())[:300]}", flush=True)
    print(f"{len(suite.mapped_ops)} mapped ops: {' '.join(sorted(suite.mapped_ops))}")
    for what, count in [*sorted(suite.counts.items()), *disputed.items()]:
        print(f"{count:5} {what}")
    passed = len(tests) - failures - disputed.total()
    print(f"{passed}/{len(tests)} pass, {failures} fail, with onnx {onnx.__version__}")
    return 1 if failures or not tests else 0


if __name__ == "__main__":
    sys.exit(main())
