"""Compares the ops of language models, and each spelling of packed weights, with the runtimes.

The program under test is named by the environment variable LOWBIT.
"""

import json
from collections import Counter

import composites
import numpy as np
import onnx
import pytest
from composites import Node, codes, scales, tokens
from runners import openvino_runner, ort_runner
from test_runtimes import kernels_of_onnxruntime, lowbit


def assert_close(found, expected):
    for actual, wanted in zip(found, expected, strict=True):
        assert actual.shape == wanted.shape
        np.testing.assert_allclose(actual, wanted, rtol=2e-4, atol=2e-5)


def run_in_lowbit(path, feed):
    np.savez(inputs := path.with_name("inputs.npz"), **feed)
    lowbit("run", path, "--input", inputs, "-o", outputs := path.with_name("outputs"))
    return [np.load(file) for file in sorted(outputs.iterdir())]


def lower(source, name, *options):
    out, report = source.with_name(name), source.with_name("report.json")
    lowbit("lower", source, "-o", out, "--report", report, *options)
    return out, json.loads(report.read_text())


def kinds_in(path):
    return Counter(node.op_type for node in onnx.load(path).graph.node)


@pytest.mark.parametrize("node", composites.NODES, ids=str)
def test_op_runs_and_converts_as_in_onnxruntime(node, tmp_path):
    onnx.save(node.model(), source := tmp_path / "source.onnx")
    expected = ort_runner(str(source))(node.feed)
    assert_close(run_in_lowbit(source, node.feed), expected)

    whole, report = lower(source, "whole.onnx")
    assert (kinds_in(whole), len(report["layers"])) == ({node.kind: 1}, node.products)
    assert_close(ort_runner(str(whole))(node.feed), expected)
    opened, _ = lower(source, "opened.onnx", "--allow", "open-composite")
    assert_close(ort_runner(str(opened), optimize=True)(node.feed), expected)
    lowbit("convert", source, "-o", ir := tmp_path / "out.xml")
    assert_close(openvino_runner(str(ir), optimize=True)(node.feed), expected)


@pytest.mark.parametrize("has_zero", [False, True])
def test_weights_in_blocks_go_round_all_spellings_and_stay_packed(has_zero, tmp_path):
    inputs = [tokens(288), codes(256, 9, 16), scales(256, 9), codes(256, 5) if has_zero else None]
    node = Node("MatMulNBits", inputs, {"K": 288, "N": 256, "block_size": 32})
    onnx.save(node.model(), source := tmp_path / "source.onnx")
    expected = ort_runner(str(source))(node.feed)
    lowbit("convert", source, "-o", ir := tmp_path / "ir.xml")
    lowbit("convert", ir, "-o", standard := tmp_path / "standard.onnx")
    lowbit("convert", standard, "-o", again := tmp_path / "again.xml")
    packed, report = lower(standard, "packed.onnx", "--allow", "blocks-to-matmul-nbits", "--verify")

    assert report["layers"][0]["weight_only"] == {"group": 32, "per_tensor": False}
    assert (kinds_in(standard)["DequantizeLinear"], kinds_in(packed)["MatMulNBits"]) == (1, 1)
    assert kernels_of_onnxruntime(standard) == {"MatMulNBits": 1}
    for path in (ir, standard, again, packed):
        is_ir = path.suffix == ".xml"
        runner = (openvino_runner if is_ir else ort_runner)(str(path), optimize=True)
        assert_close(runner(node.feed), expected)
        size = path.with_suffix(".bin" if is_ir else ".onnx").stat().st_size
        assert size == pytest.approx(source.stat().st_size, rel=0.05)


def test_nf4_weights_go_to_onnx_and_back(tmp_path):
    attributes = {"K": 256, "N": 128, "block_size": 64, "quant_type": 1}
    node = Node("MatMulBnb4", [tokens(256), codes(128 * 128), scales(512)], attributes)
    onnx.save(node.model(), source := tmp_path / "source.onnx")
    lowbit("convert", source, "-o", ir := tmp_path / "ir.xml")
    lowbit("convert", ir, "-o", standard := tmp_path / "standard.onnx")
    lowbit("convert", standard, "-o", again := tmp_path / "again.xml")

    assert_close(ort_runner(str(standard), True)(node.feed), ort_runner(str(source))(node.feed))
    assert 'element_type="nf4"' in again.read_text()
    assert again.with_suffix(".bin").read_bytes() == ir.with_suffix(".bin").read_bytes()
    assert "nf4 in groups of 64" in lowbit("explain", standard)
