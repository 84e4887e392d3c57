"""The Python package beside its peers: PYTHONPATH=build/python python tests/slow/python_peers.py

rule     One rule over chain-3000, from file to file, in lowbit and in onnxscript's rewriter.
compare  `compare` and ONNX Runtime's qdq_loss_debug, on timm's trained ResNet-50 and photographs.

It needs requirements.txt, though not torch, and exits with 1 if lowbit misses a goal.
"""

import os

# The peers would otherwise report their use over the network.
os.environ.update(CI="true", ORT_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_TELEMETRY="1")

import argparse
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import huggingface_hub
import numpy as np
import onnx
import onnx_ir
import safetensors.numpy
import skimage
from onnxruntime import quantization
from onnxruntime.quantization import qdq_loss_debug
from onnxscript.rewriter import pattern

import lowbit

sys.path.append(str(Path(__file__).parents[2] / "bench"))
import workloads

PHOTOS = ["astronaut", "chelsea", "coffee", "rocket"]


def race(rounds: int, **works) -> tuple[float, list]:
    """How many times quicker the first is than the second, at their best, and their results."""
    seconds, results = {name: [] for name in works}, {}
    for _ in range(rounds):
        for name, work in works.items():
            wall, processor = time.perf_counter(), time.process_time()
            results[name] = work()
            seconds[name].append((time.perf_counter() - wall, time.process_time() - processor))
    for name, times in seconds.items():
        print("{}: {:.3f} s, {:.3f} s of processor time".format(name, *min(times)))
    ours, theirs = (min(times)[0] for times in seconds.values())
    print(f"lowbit is {theirs / ours:.1f} times quicker")
    return theirs / ours, list(results.values())


@lowbit.rule("add", exactness="exact")
def add_to_subtract(node):
    patch = lowbit.Patch(node)
    patch.replace(
        node.output, patch.add("subtract", node.input(0), patch.add("negate", node.input(1)))
    )
    return patch


def rule(folder: Path, rounds: int) -> bool:
    source = workloads.write("chain-3000", folder)

    def with_onnxscript():
        model = onnx_ir.load(source)
        same = pattern.RewriteRule(
            lambda op, a, b: op.Add(a, b), lambda op, a, b: op.Sub(a, op.Neg(b))
        )
        same.apply_to_model(model)
        onnx_ir.save(model, folder / "theirs.onnx")

    ratio, _ = race(
        rounds,
        lowbit=lambda: lowbit.rewrite(source, [add_to_subtract], folder / "ours.onnx"),
        onnxscript=with_onnxscript,
    )
    for name in ("ours.onnx", "theirs.onnx"):
        ops = Counter(node.op_type for node in onnx.load(folder / name).graph.node)
        assert (ops["Add"], ops["Sub"], ops["Neg"]) == (0, 3000, 3000), name
    return ratio >= 5


def resnet50() -> lowbit.Model:
    path = huggingface_hub.hf_hub_download("timm/resnet50.a1_in1k", "model.safetensors")
    tensors, b = safetensors.numpy.load_file(path), lowbit.Builder("resnet50")

    def window(size, stride):
        return {"strides": [stride] * 2, "pads_begin": [size // 2] * 2, "pads_end": [size // 2] * 2}

    def layer(x, conv, norm, stride=1):
        weights = tensors[f"{conv}.weight"]
        x = b.add("convolution", x, weights, name=conv, **window(weights.shape[-1], stride))
        parts = ("weight", "bias", "running_mean", "running_var")
        return b.add("batch_norm", x, *(tensors[f"{norm}.{part}"] for part in parts), name=norm)

    x = b.add("relu", layer(b.input("image", "f32", [1, 3, 224, 224]), "conv1", "bn1", 2))
    x = b.add("max_pool", x, kernel=[3, 3], **window(3, 2))
    for stage, blocks in enumerate((3, 4, 6, 3), 1):
        for block in range(blocks):
            at, stride = f"layer{stage}.{block}.", 2 if block == 0 and stage > 1 else 1
            y = b.add("relu", layer(x, at + "conv1", at + "bn1"))
            y = b.add("relu", layer(y, at + "conv2", at + "bn2", stride))
            y = layer(y, at + "conv3", at + "bn3")
            skip = x if block else layer(x, at + "downsample.0", at + "downsample.1", stride)
            x = b.add("relu", b.add("add", y, skip))
    x = b.add("flatten", b.add("avg_pool", x, kernel=[7, 7]))
    return b.build(
        {
            "logits": b.add(
                "gemm", x, tensors["fc.weight"], tensors["fc.bias"], transpose_b=True, name="fc"
            )
        }
    )


class Reader(quantization.CalibrationDataReader):
    def __init__(self, images: np.ndarray) -> None:
        self.batches = ({"image": image} for image in images)

    def get_next(self):
        return next(self.batches, None)


def compare(folder: Path, rounds: int) -> bool:
    photos = np.float32(
        [skimage.transform.resize(getattr(skimage.data, name)(), (224, 224)) for name in PHOTOS]
    )
    photos = np.concatenate([photos, photos[:, :, ::-1]])
    images = np.float32((photos - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).transpose(
        0, 3, 1, 2
    )[:, None]
    exported, folded, quantized = (folder / f"{name}.onnx" for name in ("bn", "float", "qdq"))
    lowbit.save(resnet50(), exported)
    quantization.quant_pre_process(exported, folded, skip_symbolic_shape=True)
    quantization.quantize_static(folded, quantized, Reader(images), per_channel=True)

    def with_onnxruntime():
        def activations(model):
            qdq_loss_debug.modify_model_output_intermediate_tensors(model, folder / "probe.onnx")
            return qdq_loss_debug.collect_activations(folder / "probe.onnx", Reader(images))

        pairs = qdq_loss_debug.create_activation_matching(
            activations(quantized), activations(folded)
        )
        return qdq_loss_debug.compute_activation_error(pairs)

    ratio, (ours, theirs) = race(
        rounds,
        lowbit=lambda: lowbit.compare(folded, quantized, {"image": images}),
        qdq_loss_debug=with_onnxruntime,
    )
    gaps = [abs(layer.sqnr_db - theirs[layer.tensor]["xmodel_err"]) for layer in ours.layers]
    print(
        f"{len(gaps)} layers on {len(images)} images: sqnr_db is at most {max(gaps):.3f} dB apart"
    )
    unfolded = {x.partner: x for x in lowbit.compare(exported, quantized, {"image": images}).layers}
    gaps += [abs(x.sqnr_db - unfolded[x.partner].sqnr_db) for x in ours.layers]
    gaps += [abs(x.own_sqnr_db - unfolded[x.partner].own_sqnr_db) for x in ours.layers]
    print(f"With its BatchNorms, the float model gives the same within {max(gaps[54:]):.3f} dB")
    return ratio >= 2 and max(gaps) <= 0.5


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=["rule", "compare"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--keep", type=Path, help="a folder for the models")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        check = rule if options.check == "rule" else compare
        sys.exit(0 if check(options.keep or Path(temporary), options.rounds) else 1)
