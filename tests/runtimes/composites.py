"""Single ops of language models over their attributes and optional inputs, with seeded values."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import ml_dtypes
import numpy as np
import onnx
from onnx import helper, numpy_helper

RANDOM = np.random.default_rng(0)
BATCH, TOKENS, PAST, HEADS, DEPTH = 2, 3, 2, 4, 16
WIDTH = HEADS * DEPTH


@dataclass
class Fed:
    """An input of the graph. Its extents along `open_axes` are left out of the file."""

    value: np.ndarray
    open_axes: tuple[int, ...] = ()


@dataclass
class Node:
    kind: str
    inputs: list[Any]
    attributes: dict[str, Any] = field(default_factory=dict)
    outputs: tuple[int, ...] = (0,)
    opset: int = 0  # 0 for the domain com.microsoft.
    products: int = 0

    def __str__(self) -> str:
        given = "".join("-" if x is None else "x" for x in self.inputs)
        return f"{self.kind} {self.opset} {given} {self.attributes}"

    @property
    def feed(self) -> dict[str, np.ndarray]:
        return {f"x{i}": x.value for i, x in enumerate(self.inputs) if isinstance(x, Fed)}

    def model(self) -> onnx.ModelProto:
        names = ["" if x is None else f"x{i}" for i, x in enumerate(self.inputs)]
        results = [f"y{i}" if i in self.outputs else "" for i in range(max(self.outputs) + 1)]
        domain = "" if self.opset else "com.microsoft"
        node = helper.make_node(self.kind, names, results, domain=domain, **self.attributes)
        ports, constants = [], []
        for name, x in zip(names, self.inputs, strict=True):
            if isinstance(x, Fed):
                shape = [None if i in x.open_axes else n for i, n in enumerate(x.value.shape)]
                element = helper.np_dtype_to_tensor_dtype(x.value.dtype)
                ports.append(helper.make_tensor_value_info(name, element, shape))
            elif name:
                constants.append(numpy_helper.from_array(np.asarray(x), name))
        ends = [helper.make_empty_tensor_value_info(name) for name in results if name]
        graph = helper.make_graph([node], self.kind, ports, ends, constants)
        imports = [
            helper.make_opsetid("", self.opset or 21),
            helper.make_opsetid("com.microsoft", 1),
        ]
        return helper.make_model(graph, opset_imports=imports, ir_version=11)


def reals(*shape: int, scale: float = 1) -> np.ndarray:
    return RANDOM.normal(0, scale, shape).astype(np.float32)


def codes(*shape: int, low: int = 0, high: int = 255, dtype: Any = np.uint8) -> np.ndarray:
    return np.asarray(RANDOM.integers(low, high + 1, shape)).astype(dtype)


def scales(*shape: int) -> np.ndarray:
    return np.asarray(RANDOM.uniform(0.002, 0.004, shape), np.float32)


def tokens(width: int = WIDTH, count: int = TOKENS) -> Fed:
    return Fed(reals(BATCH, count, width), (0, 1))


def by_head(heads: int = HEADS, count: int = PAST) -> Fed:
    return Fed(reals(BATCH, heads, count, DEPTH), (0, 2))


def whole(values: Any, dtype: Any = np.int32) -> Fed:
    return Fed(np.asarray(values, dtype), (0,) if np.ndim(values) else ())


def masks(keys: int) -> list[Fed | None]:
    """Each of ONNX Runtime's forms. Every query sees the first or the second key."""
    flat, square = codes(BATCH, keys, high=1), codes(BATCH, TOKENS, keys, high=1)
    flat[:, 0] = square[..., 0] = 1
    return [None, whole([keys, keys - 1]), whole(flat), whole(square)]


def standard_attention() -> Iterator[Node]:
    keys = PAST + TOKENS
    split = {"q_num_heads": HEADS, "kv_num_heads": 2}
    flat = [tokens(), tokens(2 * DEPTH), tokens(2 * DEPTH)]
    cache = [by_head(2), by_head(2)]
    some = codes(BATCH, 1, TOKENS, keys, high=1) > 0
    some[..., 0] = True
    for mask, causal in itertools.product([None, Fed(some), Fed(reals(TOKENS, keys))], (0, 1)):
        attributes = split | {"is_causal": causal}
        yield Node("Attention", [*flat, mask, *cache], attributes, (0, 1, 2), 23, 2)
    heads = [by_head(HEADS, TOKENS), by_head(2, 5), by_head(2, 5)]
    for mode in range(4):
        capped = {"qk_matmul_output_mode": mode, "softcap": 2.0, "scale": 0.3}
        yield Node("Attention", [*heads, Fed(reals(TOKENS, 5))], capped, (0, 3), 24, 2)
    filled = whole([5, 4], np.int64)
    yield Node("Attention", [*heads, None, None, None, filled], {"is_causal": 1}, (0,), 24, 2)


def rotary() -> Iterator[Node]:
    positions = Fed(codes(BATCH, TOKENS, high=9, dtype=np.int64), (0, 1))
    for interleaved, turned in itertools.product((0, 1), (0, 8)):
        table = [reals(10, (turned or DEPTH) // 2) for _ in range(2)]
        attributes = {
            "interleaved": interleaved,
            "rotary_embedding_dim": turned,
            "num_heads": HEADS,
        }
        for x in (tokens(), by_head(HEADS, TOKENS)):
            yield Node("RotaryEmbedding", [x, *table, positions], attributes, opset=23)
            yield Node("RotaryEmbedding", [x, positions, *table], attributes)
    table = [reals(10, DEPTH // 2) for _ in range(2)]
    yield Node("RotaryEmbedding", [tokens(), np.int64([4]), *table])
    rows = [tokens(DEPTH // 2), tokens(DEPTH // 2)]
    yield Node("RotaryEmbedding", [tokens(), *rows], {"num_heads": HEADS}, opset=23)


def runtime_attention() -> Iterator[Node]:
    weights, bias = reals(WIDTH, 3 * WIDTH, scale=0.1), reals(3 * WIDTH)
    stacked = Fed(reals(2, BATCH, HEADS, PAST, DEPTH), (1, 3))
    keys = PAST + TOKENS
    for mask, causal in itertools.product(masks(keys), (0, 1)):
        attributes = {"num_heads": HEADS, "unidirectional": causal}
        yield Node("Attention", [tokens(), weights, bias, mask, stacked], attributes, (0, 1), 0, 3)
        inputs = [tokens(), tokens(), tokens(), bias, mask, None, by_head(), by_head()]
        yield Node("MultiHeadAttention", inputs, attributes, (0, 1, 2), 0, 2)
    heads = {"num_heads": HEADS}
    added = Fed(reals(1, HEADS, TOKENS, TOKENS))
    inputs = [tokens(), weights, bias, whole([3, 2, 0, 1]), None, added]
    yield Node("Attention", inputs, heads | {"mask_filter_value": -3.0, "scale": 0.5}, products=3)
    uneven = heads | {"qkv_hidden_sizes": [80, 80, 32]}
    yield Node("Attention", [tokens(), weights, bias], uneven, products=3)
    yield Node("MultiHeadAttention", [tokens(), by_head(), by_head()], heads, products=2)
    inputs = [tokens(), tokens(count=5), tokens(32, 5), reals(2 * WIDTH + 32)]
    yield Node("MultiHeadAttention", inputs, heads, products=2)
    for columns, (dtype, low) in itertools.product(
        [(), (3 * WIDTH,)], [(np.uint8, 0), (np.int8, -60)]
    ):
        x = Fed(codes(BATCH, TOKENS, WIDTH), (0, 1))
        matrix = codes(WIDTH, 3 * WIDTH, low=low, high=low + 120, dtype=dtype)
        zeros = [np.uint8(120), codes(*columns, low=low + 58, high=low + 62, dtype=dtype)]
        inputs = [x, matrix, bias, np.float32(0.01), scales(*columns), whole([3, 2]), *zeros]
        yield Node("QAttention", inputs, heads, products=3)


def grouped_attention() -> Iterator[Node]:
    heads = {"num_heads": HEADS, "kv_num_heads": 2}
    table = [reals(12, DEPTH // 2) for _ in range(2)]
    # New tokens, the length of the cache, and where each sample ends.
    steps = [(3, 0, [2, 2]), (1, 4, [4, 2]), (3, 2, [4, 4]), (1, 8, [3, 5])]
    extras: list[dict[str, Any]] = [{}, {"do_rotary": 1}, {"do_rotary": 1, "rotary_interleaved": 1}]
    extras += [{"local_window_size": 2}, {"softcap": 1.5, "scale": 0.4}, {"smooth_softmax": 1}]
    for (count, past, ends), extra in itertools.product(steps, extras):
        packed = "rotary_interleaved" in extra
        inputs = [tokens(WIDTH + 4 * DEPTH, count), None, None] if packed else []
        inputs = inputs or [tokens(width, count) for width in (WIDTH, 2 * DEPTH, 2 * DEPTH)]
        inputs += [by_head(2, past), by_head(2, past), whole(ends), whole(max(ends) + 1)]
        inputs += table if "do_rotary" in extra else []
        if count > 1 and past:  # ONNX Runtime continues a prompt only for a single sample.
            inputs = [
                Fed(x.value[:1], x.open_axes) if getattr(x, "open_axes", ()) else x for x in inputs
            ]
        yield Node("GroupQueryAttention", inputs, heads | extra, (0, 1, 2), products=2)
    inputs = [tokens(width, 1) for width in (WIDTH, 2 * DEPTH, 2 * DEPTH)]
    inputs += [by_head(2, 4), by_head(2, 4), whole([4, 4]), whole(5), *table]
    inputs += [whole([[7], [2]], np.int64), Fed(reals(BATCH, 1, 1, 5)), reals(HEADS)]
    yield Node("GroupQueryAttention", inputs, heads | {"do_rotary": 1}, (0, 1, 2), products=2)


def normalizations() -> Iterator[Node]:
    scale, shift, bias = reals(3, WIDTH)
    yield Node("SimplifiedLayerNormalization", [tokens(), scale], {"epsilon": 0.1}, opset=17)
    yield Node("SkipLayerNormalization", [tokens(), tokens(), scale, shift, bias], outputs=(0, 3))
    yield Node("SkipLayerNormalization", [tokens(), Fed(reals(TOKENS, WIDTH)), scale])
    yield Node(
        "SkipSimplifiedLayerNormalization", [tokens(), tokens(), scale, bias], outputs=(0, 3)
    )
    words, segments = (whole(codes(BATCH, TOKENS, high=most)) for most in (9, 1))
    tables = [reals(rows, WIDTH) for rows in (10, 6, 2)]
    mask = whole([[1, 1, 1], [1, 1, 0]])
    inputs = [words, segments, *tables, scale, shift, mask]
    yield Node("EmbedLayerNormalization", inputs, outputs=(0, 1, 2))
    inputs = [words, None, *tables[:2], None, scale, shift, None, whole([[3, 1, 5]])]
    yield Node("EmbedLayerNormalization", inputs, outputs=(0, 1))
    stored = [codes(*np.shape(x)) for x in (*tables, scale, shift)]
    inputs = [words, segments, *stored, mask, *scales(5), *codes(5, low=100, high=140)]
    yield Node("QEmbedLayerNormalization", inputs, outputs=(0, 1))
    for kind in ("BiasGelu", "FastGelu"):
        yield Node(kind, [tokens(), bias])
    for kind in ("Gelu", "FastGelu", "QuickGelu"):
        yield Node(kind, [tokens()])
    yield Node(
        "GroupNormalization", [by_head(), reals(HEADS), reals(HEADS)], {"num_groups": 2}, opset=21
    )


def fused_layers() -> Iterator[Node]:
    image, kernel = Fed(reals(1, 4, 5, 6)), reals(6, 2, 3, 3)
    activations = {
        "Relu": [],
        "Tanh": [],
        "LeakyRelu": [0.2],
        "Clip": [-1.0, 2.0],
        "HardSigmoid": [0.3, 0.4],
    }
    for name, parameters in activations.items():
        attributes: dict[str, Any] = {"activation": name, "group": 2, "pads": [1, 0, 2, 1]}
        attributes |= {"activation_params": parameters} if parameters else {"strides": [2, 1]}
        yield Node("FusedConv", [image, kernel, reals(6)], attributes, products=1)
    attributes = {"activation": "Sigmoid", "group": 2, "auto_pad": "SAME_LOWER"}
    yield Node("FusedConv", [image, kernel, None, Fed(reals(1, 6, 5, 6))], attributes, products=1)
    attributes = {"activation": "LeakyRelu", "activation_alpha": 0.1, "transB": 1, "beta": 2.0}
    yield Node("FusedGemm", [Fed(reals(3, 5)), reals(4, 5), reals(4)], attributes, products=1)
    for flag in ("transA", "transB", "transBatchA", "transBatchB"):
        inputs = [Fed(reals(3, 3, 3, 3)), Fed(reals(3, 3, 3, 3))]
        yield Node("FusedMatMul", inputs, {flag: 1, "alpha": 0.5}, products=1)


def packed_weights() -> Iterator[Node]:
    for bits, columns, zero in itertools.product(
        (2, 4, 8), (64, 96, 70), ("none", "packed", "real")
    ):
        if zero == "real" and bits != 4:
            continue
        blocks = -(-columns // 32)
        zeros = {"packed": codes(5, -(-blocks * bits // 8)), "real": reals(5, blocks) + 8}.get(zero)
        inputs = [
            tokens(columns),
            codes(5, blocks, 4 * bits),
            scales(5, blocks),
            zeros,
            None,
            reals(5),
        ]
        yield Node(
            "MatMulNBits",
            inputs,
            {"K": columns, "N": 5, "bits": bits, "block_size": 32},
            products=1,
        )
    shape = {"K": WIDTH, "N": 6, "block_size": 32}
    inputs = [tokens(), codes(6, 2, 16), scales(12), codes(6)]
    yield Node("MatMulNBits", inputs, shape, products=1)
    yield Node(
        "MatMulBnb4", [tokens(), codes(192), scales(12)], shape | {"quant_type": 1}, products=1
    )
    rows = whole([[0, 6], [-1, 3]], np.int64)
    for bits, has_zero in itertools.product((4, 8), (False, True)):
        zeros = codes(7, -(-3 * bits // 8)) if has_zero else None
        inputs = [codes(7, 6 * bits), rows, scales(7, 3), zeros]
        yield Node("GatherBlockQuantized", inputs, {"bits": bits, "block_size": 16})
    for axis, grid in ((1, (32, 2)), (0, (2, 32))):
        table, zeros = (codes(*s, low=-8, high=7, dtype=ml_dtypes.int4) for s in ((32, 32), grid))
        attributes = {"quantize_axis": axis, "block_size": 16}
        yield Node("GatherBlockQuantized", [table, rows, scales(*grid), zeros], attributes)


def recurrent() -> Iterator[Node]:
    for direction, columns in (("forward", ()), ("reverse", (32,)), ("bidirectional", ())):
        ways = 2 if direction == "bidirectional" else 1
        w, r = (codes(ways, rows, 32, low=-60, high=60, dtype=np.int8) for rows in (6, 8))
        states = [Fed(reals(ways, BATCH, 8), (1,)) if columns else None for _ in range(2)]
        grid = [scales(ways, *columns), np.zeros((ways, *columns), np.int8)]
        inputs = [Fed(reals(4, BATCH, 6), (0, 1)), w, r, reals(ways, 64), None, *states, None]
        attributes = {"hidden_size": 8, "direction": direction}
        yield Node("DynamicQuantizeLSTM", inputs + 2 * grid, attributes, (0, 1, 2), 0, 2 * ways)


def standard() -> Iterator[Node]:
    extents = dict(zip("bhijkl.", (2, 3, 4, 5, 3, 2, 2), strict=True))
    equations = {
        "bihk,bjhk->bhij": 1,
        "ijkl,klh->hji": 1,
        "ij,jk,kl": 2,
        "...ii->...i": 0,
        "i,j": 0,
    }
    equations |= {"bi,bi->b": 1, "...ij,j": 1, "ijk->": 0, "bhi,hj,bj->i": 2}
    for equation, products in equations.items():
        terms = equation.split("->")[0].replace("...", ".").split(",")
        inputs = [Fed(reals(*(extents[label] for label in term)), (0,)) for term in terms]
        yield Node("Einsum", inputs, {"equation": equation}, opset=21, products=products)
    ties = Fed(codes(3, 9, 2, high=3, dtype=np.float32) - 1, (0,))
    for largest in (0, 1):
        yield Node("TopK", [ties, np.int64([4])], {"axis": 1, "largest": largest}, (0, 1), 21)
    yield Node("NonZero", [ties], opset=21)
    for exclusive, reverse in itertools.product((0, 1), repeat=2):
        x = whole(codes(3, 5, 2)) if exclusive else tokens()
        yield Node(
            "CumSum", [x, np.int64(-2)], {"exclusive": exclusive, "reverse": reverse}, opset=21
        )
    edges = Fed(np.float32([0, np.inf, -np.inf, np.nan]))
    yield Node("IsInf", [edges], {"detect_negative": 0}, opset=21)
    inputs = [whole([[0, -1], [7, 2]], np.int64), np.int64(4), np.float32([-1, 3])]
    yield Node("OneHot", inputs, {"axis": 1}, opset=21)


FAMILIES = (standard_attention, rotary, runtime_attention, grouped_attention, normalizations)
NODES = [
    node
    for family in (*FAMILIES, fused_layers, packed_weights, recurrent, standard)
    for node in family()
]
