"""Building and editing models, and rules and ops in Python."""

import pickle
import threading
import time
import traceback
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import lowbit

ROOT = Path(__file__).parents[3]
MODEL = ROOT / "tools/demo/fashion_cnn.onnx"
INPUTS = {"image": np.load(ROOT / "tools/demo/images.npy")}
CONV = "/conv1/conv1.0/Conv"


def chain(*ops: str) -> lowbit.Model:
    builder = lowbit.Builder()
    x = builder.input("x", "f32", ["N", 4])
    for index, op in enumerate(ops):
        x = builder.add(op, x, name=f"{op}{index}")
    return builder.build({"y": x})


@lowbit.op(infer=lambda x, axis: x, onnx=("com.example", "RunningMax"))
def running_max(x, *, axis=-1):
    return np.maximum.accumulate(x, axis)


@lowbit.rule("running_max", exactness="exact")
def move_running_max(node):
    grid = node.input().dequantized
    if grid is None or grid.scale.size > 1 or grid.zero.size > 1:
        return None
    if grid.scale < 0:
        return lowbit.Refusal("the scale reverses the order", code="negative-scale")
    patch = lowbit.Patch(node)
    patch.replace(node.output, patch.dequantize(patch.add(node, grid.codes), grid.scale, grid.zero))
    return patch


def test_a_built_model_runs_here_and_in_onnxruntime() -> None:
    weights = np.random.default_rng(0).standard_normal((4, 2, 3, 3), np.float32)
    builder = lowbit.Builder("net")
    x = builder.input("x", "f32", ["N", 2, 9, 9])
    y = builder.add("convolution", x, weights, strides=(2, 2), name="conv")
    assert (y.element, y.shape) == ("f32", ["N", 4, 4, 4])
    codes = builder.add("quantize", builder.add("multiply", y, 2), 0.25, 3, type="i8")
    low, high = builder.add_multi(
        "split", builder.add("dequantize", codes, 0.25, 3), axis=1, count=2
    )
    model = builder.build({"y": builder.add("subtract", low, high)})
    weights[:] = 0  # The model has its own copy.
    inputs = {"x": np.linspace(-1, 1, 162, dtype=np.float32).reshape(1, 2, 9, 9)}
    (theirs,) = onnxruntime.InferenceSession(model.to_bytes()).run(None, inputs)
    assert theirs.any()
    np.testing.assert_array_equal(lowbit.run(model, inputs)["y"], theirs)
    assert model.node("conv").attributes["strides"] == [2, 2]
    assert repr(model).startswith("<Model net(x: f32[N,2,9,9]) -> (y: f32[N,2,4,4])")


def test_the_builder_fails_at_the_offending_call_and_goes_on() -> None:
    builder = lowbit.Builder()
    x = builder.input("x", "f32", [2, 3])
    for message, call in {
        "matmul": lambda: builder.add("matmul", x, x),
        "no op is named 'rellu'": lambda: builder.add("rellu", x),
        "no attribute axes; it has axis": lambda: builder.add("softmax", x, axes=[0]),
        "axis cannot be 'last'": lambda: builder.add("softmax", x, axis="last"),
        "rounding: expected one of": lambda: builder.add("quantize", x, 1.0, rounding="up"),
        "another graph": lambda: builder.add("relu", chain().inputs["x"]),
        "i4 cannot hold 9": lambda: builder.constant([9], "i4"),
        "already is an input": lambda: builder.input("x", "f32", [1]),
        "no element type": lambda: builder.input("z", "float", [1]),
        "broadcast": lambda: builder.dequantize(x, np.arange(5)),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()
    model = builder.build({"y": builder.add("relu", x)})
    assert [node.op for node in model.nodes] == ["parameter", "relu", "result"]


@pytest.mark.parametrize("target", [None, "onnx", "integer-only"])
def test_ops_and_attributes_are_enough_to_build_a_model_again(target) -> None:
    model = lowbit.lower(MODEL, target=target).model if target else lowbit.load(MODEL)
    builder, copies = lowbit.Builder(), {None: None}
    for name, value in model.inputs.items():
        copies[value] = builder.input(name, value.element, value.shape)
    for node in model.nodes:
        if node.op not in ("parameter", "result"):
            operands = [copies[value] for value in node.inputs]
            results = builder.add_multi(node.op, *operands, **node.attributes)
            copies.update(zip(node.outputs, results, strict=True))
    copy = builder.build({"logits": copies[model.outputs["logits"]]})
    np.testing.assert_equal(lowbit.run(copy, INPUTS), lowbit.run(model, INPUTS))


def test_names_lead_to_nodes_and_values() -> None:
    model = lowbit.load(MODEL)
    conv = model.node(CONV)
    assert [user.op for user in conv.output.users] == ["quantize"]
    assert model.value(conv.output.name).producer == conv
    assert conv.input(1).dequantized.scale.shape == (16, 1, 1, 1)
    with pytest.raises(KeyError, match="absent"):
        model.value("absent")


def test_constants_are_replaced_in_a_copy() -> None:
    model = lowbit.load(MODEL)
    before = str(model)
    codes = model.node("/classifier/Gemm").input(1).dequantized.codes
    edited = model.with_constants({codes.name: np.zeros(codes.shape)})
    assert edited.value(codes.name).element == "i8"
    assert np.ptp(lowbit.run(edited, INPUTS)["logits"], axis=0).max() == 0
    assert str(model) == before
    with pytest.raises(ValueError, match="i8 cannot hold 200"):
        model.with_constants({codes.name: np.full(codes.shape, 200)})
    with pytest.raises(ValueError, match="/classifier/Gemm"):
        model.with_constants({codes.name: np.zeros((10, 7))})


def test_the_two_parts_of_a_cut_compute_the_whole() -> None:
    model = lowbit.load(MODEL)
    name = model.node("/MaxPool").output.name
    head, tail = model.cut(outputs=[name]), model.cut(inputs=[name])
    assert list(tail.inputs) == [name]
    middle = lowbit.run(head, INPUTS)
    np.testing.assert_equal(middle, lowbit.run(model, INPUTS, outputs=[name]))
    np.testing.assert_equal(lowbit.run(tail, middle), lowbit.run(model, INPUTS))


def test_ranges_hold_every_value_of_a_run() -> None:
    model = lowbit.lower(MODEL, target="generic").model
    ranges = lowbit.ranges(model, input_ranges={"image": (0, 1)})
    assert {value.name for node in model.nodes for value in node.outputs} <= ranges.keys()
    for name, array in lowbit.run(model, INPUTS, outputs=list(ranges)).items():
        assert -np.inf < ranges[name][0] <= array.min() <= array.max() <= ranges[name][1] < np.inf


def test_a_model_pickles() -> None:
    for model in (lowbit.load(MODEL), chain("relu", "running_max")):
        copy = pickle.loads(pickle.dumps(model))
        assert (str(copy), copy.to_bytes()) == (str(model), model.to_bytes())


def test_lower_takes_a_dict_and_fills_the_sums() -> None:
    lowering = lowbit.lower(MODEL, target={"version": 1, "name": "mine", "base": "generic"})
    assert lowering.target == "mine"
    explained = lowbit.explain(MODEL, target="generic").layers
    assert [layer.sums.high for layer in lowering.layers] == [x.sums.high for x in explained]


def test_a_custom_op_goes_from_onnx_through_a_rule_and_back(tmp_path: Path) -> None:
    builder = lowbit.Builder()
    x = builder.dequantize(builder.input("q", "u8", [3, 4]), 0.5, 128)
    lowbit.save(builder.build({"y": builder.add("running_max", x, axis=0)}), tmp_path / "a.onnx")
    lowering = lowbit.lower(
        tmp_path / "a.onnx", tmp_path / "b.onnx", rules=[move_running_max], verify=True
    )
    assert lowering.verification
    assert lowering.applied["move-running-max"] == 1
    first = onnx.load(tmp_path / "b.onnx").graph.node[0]
    assert (first.domain, first.op_type, first.input[0]) == ("com.example", "RunningMax", "q")
    q = np.arange(12, dtype=np.uint8).reshape(3, 4)[::-1]
    np.testing.assert_equal(lowbit.run(tmp_path / "b.onnx", {"q": q})["y"], [q[0] / 2 - 64] * 3)


@pytest.mark.parametrize(
    "case", lowbit.golden_cases(ROOT / "tools/examples/custom_op.lowbit"), ids=str
)
def test_golden(case: lowbit.GoldenCase) -> None:
    case.check([move_running_max])
    with pytest.raises(AssertionError, match="but got"):
        case.check([lowbit.rule(name="move-running-max")(lambda node: None)])


def test_a_wrong_rule_fails_verification(tmp_path: Path) -> None:
    @lowbit.rule("relu")
    def drop_relu(node):
        patch = lowbit.Patch(node)
        patch.replace(node.output, node.input())
        return patch

    assert lowbit.rewrite(chain("abs", "relu"), [drop_relu], verify=True).applied == {
        "drop-relu": 1
    }
    with pytest.raises(lowbit.CheckFailed, match="divergence"):
        lowbit.rewrite(chain("sin", "relu"), [drop_relu], tmp_path / "out.onnx", verify=True)
    assert not list(tmp_path.iterdir())


def test_refusals_and_built_in_rewrites_are_reported() -> None:
    refuse = lowbit.rule("sin", name="shy")(lambda node: lowbit.Refusal("not today", code="no"))
    result = lowbit.rewrite(chain("identity", "sin", "cos"), ["remove-identity", refuse])
    assert result.applied == {"remove-identity": 1}
    assert [(*where, why.code) for *where, why in result.refusals] == [("shy", "sin1", "no")]
    assert "not today" in str(result)


@pytest.mark.parametrize("where", ["rule", "infer", "kernel"])
def test_an_exception_reaches_the_caller_and_changes_nothing(where: str, tmp_path: Path) -> None:
    armed = []

    def explode(part, result):
        if part in armed:
            raise ZeroDivisionError(part)
        return result

    lowbit.op(infer=lambda x: explode("infer", x), name="mine")(lambda x: explode("kernel", x))
    rule = lowbit.rule(name="boom")(lambda node: explode("rule", None))
    model = chain("mine")
    armed.append(where)
    with pytest.raises(ZeroDivisionError, match=where) as caught:
        lowbit.lower(model, tmp_path / "out.lowbit", rules=[rule], verify=True)
    assert traceback.extract_tb(caught.tb)[-1].name == "explode"
    assert not list(tmp_path.iterdir())


def test_an_exception_on_another_thread_reaches_the_caller() -> None:
    def kernel(x):
        time.sleep(0.01)
        return x if threading.current_thread() is threading.main_thread() else 1 // 0

    lowbit.op(infer=lambda x: x, name="fussy")(kernel)
    with pytest.raises(ZeroDivisionError):
        lowbit.run(chain("fussy"), {"x": np.zeros((200, 1, 4))}, threads=2)


def test_a_kernel_must_keep_to_its_inference() -> None:
    lowbit.op(infer=lambda x: x, name="shrinks")(lambda x: x[:, :2])
    with pytest.raises(ValueError, match=r"gave f32\[1,2\], but its inference f32\[1,4\]"):
        lowbit.run(chain("shrinks"), {"x": np.zeros((1, 4))})


def test_a_rule_that_never_settles_is_named() -> None:
    @lowbit.rule("relu")
    def start_over(node):
        patch = lowbit.Patch(node)
        patch.replace(node.output, patch.add("relu", node.input()))
        return patch

    with pytest.raises(RuntimeError, match=r"start-over .* never settles"):
        lowbit.rewrite(chain(*["relu"] * 500), [start_over])


def test_a_rule_cannot_corrupt_the_graph() -> None:
    kept = []

    @lowbit.rule("sin")
    def make_cycle(node):
        kept.append(node)
        patch = lowbit.Patch(node)
        patch.replace(node.output, patch.add("abs", node.output.users[0].output))
        return patch

    with pytest.raises(ValueError, match="cycle"):
        lowbit.rewrite(chain("sin", "cos"), [make_cycle])
    with pytest.raises(RuntimeError, match="after its rule returned"):
        kept[0].input()
    with pytest.raises(TypeError, match="must return a Patch"):
        lowbit.rewrite(chain("sin"), [lowbit.rule(name="odd")(lambda node: node)])
