import gc
import json
import signal
import sys
import threading
import time
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import lowbit

ROOT = Path(__file__).parents[3]
MODEL = ROOT / "tools/demo/fashion_cnn.onnx"
IMAGES = ROOT / "tools/demo/images.npy"
LABELS = [9, 2, 1, 1, 6, 1, 4, 6]


def test_every_kind_of_source_lowers_alike() -> None:
    sources = [MODEL, str(MODEL), MODEL.read_bytes(), onnx.load(MODEL), lowbit.load(MODEL)]
    assert len({lowbit.lower(source).model.to_bytes() for source in sources}) == 1


def test_lowering_leaves_its_source_alone() -> None:
    model = lowbit.load(MODEL)
    before = str(model)
    assert [layer.integer for layer in lowbit.lower(model).layers] == [True] * 4
    assert str(model) == before


def test_onnxruntime_runs_the_result_as_we_do() -> None:
    lowered = lowbit.lower(MODEL).model
    onnx.checker.check_model(lowered.to_onnx(), full_check=True)
    inputs = {"image": np.load(IMAGES)}
    (theirs,) = onnxruntime.InferenceSession(lowered.to_bytes()).run(None, inputs)
    ours = lowbit.run(lowered, inputs)["logits"]
    assert ours.argmax(1).tolist() == theirs.argmax(1).tolist() == LABELS
    np.testing.assert_allclose(ours, theirs, atol=np.ptp(theirs) / 100)


def test_run_takes_strided_arrays_and_gives_writable_ones() -> None:
    logits = lowbit.run(MODEL, {"image": np.load(IMAGES)[::2]})["logits"]
    assert logits.argmax(1).tolist() == LABELS[::2]
    assert logits.flags.writeable


def test_run_takes_float64() -> None:
    logits = lowbit.run(MODEL, {"image": np.load(IMAGES).astype(np.float64)})["logits"]
    assert logits.argmax(1).tolist() == LABELS


@pytest.mark.parametrize("name", ["whole.onnx", "external.onnx", "ir.xml"])
def test_a_model_does_not_change_with_its_files(name: str, tmp_path: Path) -> None:
    path = tmp_path / name
    lowbit.save(MODEL, path, external_data=name == "external.onnx")
    models = [lowbit.load(path), lowbit.lower(path).model, lowbit.fold(path)]
    before = [model.to_bytes() for model in models]
    for share in (1, 0):
        for file in tmp_path.iterdir():
            file.write_bytes(b"\x01" * (share * file.stat().st_size))
        assert [model.to_bytes() for model in models] == before


def test_saving_spares_the_weights_of_the_source(tmp_path: Path) -> None:
    source = tmp_path / "model.onnx"
    onnx.save(onnx.load(MODEL), source, save_as_external_data=True, location="model.bin")
    weights = (tmp_path / "model.bin").read_bytes()
    with pytest.raises(ValueError, match="would overwrite the input"):
        lowbit.lower(source, tmp_path / "model.xml")
    with pytest.raises(ValueError, match="would overwrite the input"):
        lowbit.save(lowbit.fold(source), tmp_path / "model.xml")
    assert (tmp_path / "model.bin").read_bytes() == weights


def test_ctrl_c_ends_a_long_call() -> None:
    timer = threading.Timer(0.2, signal.raise_signal, [signal.SIGINT])
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    start = time.monotonic()
    timer.start()
    with pytest.raises(KeyboardInterrupt):
        lowbit.verify(MODEL, MODEL, samples=20_000)
    signal.signal(signal.SIGINT, handler)
    assert time.monotonic() - start < 5


def test_an_unknown_op_fails_the_gate() -> None:
    model = onnx.load(MODEL)
    next(node for node in model.graph.node if node.op_type == "Conv").domain = "my"
    model.opset_import.add(domain="my", version=1)
    (unknown,) = lowbit.lower(model).unknown_ops
    assert (unknown.op, unknown.may_hold_float_layer) == ("my.Conv", True)
    with pytest.raises(lowbit.CheckFailed, match=r"my\.Conv"):
        lowbit.lower(model, require_integer=True)


def test_constants_are_views_that_outlive_the_model() -> None:
    wanted = {t.name: onnx.numpy_helper.to_array(t) for t in onnx.load(MODEL).graph.initializer}
    values = [value for node in lowbit.load(MODEL.read_bytes()).nodes for value in node.outputs]
    weights = next(value for value in values if value.shape == [10, 1568] and value.element == "i8")
    name, view = weights.name, weights.constant
    assert np.shares_memory(view, weights.constant)
    del values, weights
    gc.collect()
    np.testing.assert_array_equal(view, wanted[name])
    assert not view.flags.writeable


def test_shapes_can_be_named_or_pinned() -> None:
    assert lowbit.load(MODEL).inputs["image"].shape == ["N", 1, 28, 28]
    pinned = lowbit.load(MODEL, input_shapes={"image": (3, 1, 28, 28)})
    assert pinned.outputs["logits"].shape == [3, 10]
    assert pinned.outputs["logits"].producer.op == "dequantize"


def test_explain_gives_reasons_and_accumulators() -> None:
    explanation = lowbit.explain(MODEL, keep_float=["*classifier*"])
    first, *_, last = explanation.layers
    assert 16 < first.sums.bits <= 32
    assert not last.integer
    assert last.reason in str(explanation)
    assert json.loads(explanation.to_json())["float_layers"] == 1


def test_verify_tells_right_from_wrong() -> None:
    lowering = lowbit.lower(MODEL, inputs={"image": np.load(IMAGES)})
    assert lowering.verification.verdict == "passed"
    spoiled = lowering.model.to_onnx()
    weights = next(t for t in spoiled.graph.initializer if list(t.dims) == [32, 32, 3, 3])
    weights.raw_data = weights.raw_data[::-1]
    verification = lowbit.verify(MODEL, spoiled, samples=1)
    assert not verification
    assert ["conv3" in layer.name for layer in verification.layers if layer.failures] == [True]


def test_integer_only_graph_and_its_test_vectors(tmp_path: Path) -> None:
    lowering = lowbit.lower(MODEL, target="integer-only")
    assert not lowering.integer_only.float_nodes
    assert max(quantizer.codes_apart for quantizer in lowering.integer_only.rescaled) == 1
    lowbit.run(lowering.model, {"image": np.load(IMAGES)}, dump=tmp_path)
    assert "conv3" in (tmp_path / "index.json").read_text()


def test_the_hand_off_to_hardware(tmp_path: Path) -> None:
    lowering, inputs = lowbit.lower(MODEL, target="thresholds"), {"image": np.load(IMAGES)}
    cost = lowering.layers[0].cost
    assert (cost.macs, cost.weights, cost.weight_bits) == (14 * 14 * 16 * 9, 16 * 9, 8)
    assert lowbit.evaluate(lowering.model, inputs, [0, *LABELS[1:]]).top1 == 7 / 8
    lowbit.run(lowering.model, inputs, dump=tmp_path, dump_format="hex")
    assert list(tmp_path.rglob("*.hex"))
    lowbit.save(MODEL, tmp_path / "q.onnx", dialect="qonnx")
    assert "Quant" in {node.op_type for node in onnx.load(tmp_path / "q.onnx").graph.node}


def test_fold_and_save(tmp_path: Path) -> None:
    lowbit.save(lowbit.fold(MODEL, expand=True), tmp_path / "folded.onnx")
    weights = [t for t in onnx.load(tmp_path / "folded.onnx").graph.initializer if len(t.dims) > 1]
    assert [t.data_type for t in weights] == [onnx.TensorProto.FLOAT] * 4


def test_errors_are_ordinary_exceptions(tmp_path: Path) -> None:
    with pytest.raises(FileNotFoundError, match="absent"):
        lowbit.load(tmp_path / "absent.onnx")
    with pytest.raises(ValueError, match="truncated"):
        lowbit.load(MODEL.read_bytes()[:20000])
    with pytest.raises(ValueError, match="image"):
        lowbit.run(MODEL, {"image": np.zeros((1, 1, 28, 28), np.uint8)})
    with pytest.raises(TypeError):
        lowbit.lower(42)
    with pytest.raises(lowbit.CheckFailed, match="4 of 4 stay in float"):
        lowbit.lower(MODEL, tmp_path / "int.onnx", keep_float=["*"], require_integer=True)
    assert not list(tmp_path.iterdir())


def test_other_threads_run_during_a_call() -> None:
    model, order = lowbit.load(MODEL), []

    def work() -> None:
        lowbit.verify(model, model, samples=200)
        order.append("worker")

    # With so long an interval, a thread loses the GIL only by giving it up.
    interval = sys.getswitchinterval()
    sys.setswitchinterval(100)
    worker = threading.Thread(target=work)
    worker.start()
    order.append("main")
    worker.join()
    sys.setswitchinterval(interval)
    assert order == ["main", "worker"]
