"""Two public language models, exported to ONNX and compressed in each of the usual ways."""

import os

# The peers would otherwise report their use over the network.
os.environ.update(CI="true", NNCF_CI="1", ORT_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_TELEMETRY="1")

import io
import shutil
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import huggingface_hub
import nncf
import onnx
import onnxruntime as ort
import openvino
import torch
import transformers
from onnxruntime import quantization
from onnxruntime.quantization.matmul_bnb4_quantizer import MatMulBnb4Quantizer
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from onnxruntime.transformers import optimizer

ENCODER, DECODER = "Xenova/all-MiniLM-L6-v2", "HuggingFaceTB/SmolLM2-135M-Instruct"
OPSET = 17
GROUP = 32


class WithCache(torch.nn.Module):
    """Gives a decoder its cache as plain inputs and outputs."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ids, mask, positions, *past = inputs
        cache = transformers.DynamicCache()
        for layer in range(len(past) // 2):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        logits = self.model(ids, mask, positions, cache, use_cache=True).logits
        return logits, *(part for layer in cache.layers for part in (layer.keys, layer.values))


def export_decoder(path: Path) -> None:
    loader = transformers.AutoModelForCausalLM
    model = loader.from_pretrained(DECODER, attn_implementation="eager", dtype=torch.float32)
    config = model.config
    parts = [f"{i}.{part}" for i in range(config.num_hidden_layers) for part in ("key", "value")]
    tokens = torch.ones(2, 3, dtype=torch.int64)
    past = [torch.zeros(2, config.num_key_value_heads, 4, config.head_dim) for _ in parts]
    new = {0: "batch", 1: "sequence"}
    inputs = {"input_ids": new, "attention_mask": {0: "batch", 1: "total"}, "position_ids": new}
    inputs |= {f"past_key_values.{part}": {0: "batch", 2: "past"} for part in parts}
    outputs = {"logits": new} | {f"present.{part}": {0: "batch", 2: "total"} for part in parts}
    torch.onnx.export(
        WithCache(model).eval(),
        (tokens, torch.ones(2, 7, dtype=torch.int64), tokens.clone(), *past),
        path,
        input_names=list(inputs),
        output_names=list(outputs),
        dynamic_axes=inputs | outputs,
        opset_version=OPSET,
        dynamo=False,
    )


def fetch_encoder(path: Path) -> None:
    shutil.copy(huggingface_hub.hf_hub_download(ENCODER, "onnx/model.onnx"), path)


def with_four_bit_types(source: Path) -> onnx.ModelProto:
    """ONNX Runtime's quantizer raises the operator set for them, but converts no node."""
    return onnx.version_converter.convert_version(onnx.load(source), 21)


def quantize_blocks(form: Any, ops: tuple[str, ...], source: Path, path: Path) -> None:
    quantizer = MatMulNBitsQuantizer(
        with_four_bit_types(source), block_size=GROUP, quant_format=form, op_types_to_quantize=ops
    )
    quantizer.process()
    quantizer.model.save_model_to_file(str(path))


def quantize_as_bitsandbytes(source: Path, path: Path) -> None:
    quantizer = MatMulBnb4Quantizer(with_four_bit_types(source), MatMulBnb4Quantizer.NF4, GROUP)
    quantizer.process()
    quantizer.model.save_model_to_file(str(path))


def compress(mode: Any, source: Path, path: Path) -> None:
    model = openvino.convert_model(io.BytesIO(with_four_bit_types(source).SerializeToString()))
    group = -1 if mode == nncf.CompressWeightsMode.INT8_ASYM else GROUP
    model = nncf.compress_weights(model, mode=mode, group_size=group)
    openvino.save_model(model, path, compress_to_fp16=False)


def optimize_and_quantize(source: Path, path: Path) -> None:
    is_encoder = source.parent.name in ENCODER
    kind, heads, width = ("bert", 12, 384) if is_encoder else ("gpt2", 9, 576)
    with tempfile.TemporaryDirectory() as scratch:
        fused = Path(scratch) / "fused.onnx"
        model = optimizer.optimize_model(str(source), kind, heads, width, opt_level=0)
        model.save_model_to_file(str(fused))
        options = {"DefaultTensorType": onnx.TensorProto.FLOAT}
        quantization.quantize_dynamic(fused, path, extra_options=options)


QUANTIZERS: dict[str, Callable[[Path, Path], None]] = {
    "nbits.onnx": partial(
        quantize_blocks, quantization.QuantFormat.QOperator, ("MatMul", "Gather")
    ),
    "qdq.onnx": partial(quantize_blocks, quantization.QuantFormat.QDQ, ("MatMul",)),
    "bnb4.onnx": quantize_as_bitsandbytes,
    "int4.xml": partial(compress, nncf.CompressWeightsMode.INT4_ASYM),
    "int8.xml": partial(compress, nncf.CompressWeightsMode.INT8_ASYM),
    "nf4.xml": partial(compress, nncf.CompressWeightsMode.NF4),
    "w8a8.onnx": optimize_and_quantize,
}
EXPORTERS = {ENCODER: fetch_encoder, DECODER: export_decoder}


def quantized_file(repository: str, variant: str, cache: Path) -> Path:
    """The model as one of QUANTIZERS writes it. It is made on first use."""
    folder = cache / repository.split("/")[1]
    folder.mkdir(parents=True, exist_ok=True)
    source, path = folder / "float.onnx", folder / variant
    if not source.exists():
        EXPORTERS[repository](source)
    if not path.exists():
        QUANTIZERS[variant](source, path)
    return path


def extended_file(source: Path) -> Path:
    """What ONNX Runtime saves of `source` after its extended optimizations."""
    path = source.with_suffix(".extended.onnx")
    if not path.exists():
        options = ort.SessionOptions()
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        options.optimized_model_filepath = str(path)
        ort.InferenceSession(source, options)
    return path
