"""Runs a model in ONNX Runtime or OpenVINO, as written or at their default settings."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import onnx
from onnx import helper

# Turns off the runtimes' reports of their use, before they are imported.
os.environ.update(CI="true", ORT_DISABLE_TELEMETRY="1")

Array = np.ndarray
Feed = dict[str, Array]
Runner = Callable[[Feed], list[Array]]


@dataclass
class Case:
    model: onnx.ModelProto
    feeds: list[Feed]  # Of different sizes if the model is dynamic.


def ort_runner(model: bytes | str, optimize: bool = False) -> Runner:
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    # By design both runtimes round the activations of weight-only layers. That alone is turned off.
    options.add_session_config_entry("session.qdq_matmulnbits_accuracy_level", "1")
    if not optimize:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = ort.InferenceSession(
        model, options, providers=["CPUExecutionProvider"], enable_fallback=False
    )
    return lambda feed: session.run(None, feed)


@cache
def openvino_core() -> Any:
    import openvino

    return openvino.Core()


def openvino_runner(path: str, optimize: bool = False) -> Runner:
    config = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": "1"}
    config |= {"DYNAMIC_QUANTIZATION_GROUP_SIZE": "0"}
    model = openvino_core().read_model(path)
    count = len(model.outputs)
    if not optimize:  # The plug-in's fusions have no switch, but cannot swallow an output.
        config |= {"LP_TRANSFORMS_MODE": "NO", "SNIPPETS_MODE": "DISABLE"}
        live = {x.get_name() for x in model.get_parameters()}
        for op in model.get_ordered_ops():
            if any(x.get_node().get_name() in live for x in op.input_values()):
                live.add(op.get_name())
                if op.get_type_name() != "Result":
                    model.add_outputs([y for y in op.outputs() if y.get_element_type().is_real()])
    compiled = openvino_core().compile_model(model, "CPU", config)
    return lambda feed: [np.array(x) for x in compiled(feed).to_tuple()[:count]]


def declare(name: str, samples: Sequence[Array], dynamic: bool) -> onnx.ValueInfoProto:
    shape = [None] * samples[0].ndim if dynamic else samples[0].shape
    element = helper.np_dtype_to_tensor_dtype(samples[0].dtype)
    return helper.make_tensor_value_info(name, element, shape)


def make_model(graph: onnx.GraphProto, opset: int) -> onnx.ModelProto:
    imports = [helper.make_opsetid("", opset)]
    version = helper.find_min_ir_version_for(imports)
    return helper.make_model(graph, opset_imports=imports, ir_version=version)
