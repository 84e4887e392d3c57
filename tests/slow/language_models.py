"""Counts, verifies, converts and times two language models in five compressed forms.

usage: language_models.py LOWBIT [--only REGEX] [--samples N] [--cache FOLDER]

Prints the table of docs/real-models.md, and fails if a count, a verdict or a size is wrong. A time
is the converted file's over that of the runtime's own spelling, both at default settings on one
thread: for 16 tokens of the encoder, and for one token of the decoder after 32 others.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import language_files
import numpy as np
import onnxruntime as ort
import openvino
from language_files import DECODER, ENCODER

Feeds = dict[str, np.ndarray]

# The layers with weights, and the products of attention.
LAYERS = {ENCODER: (36, 12), DECODER: (211, 60)}
# ONNX Runtime's optimizer merges the encoder's three projections for attention.
MERGED_LAYERS = {ENCODER: 24, DECODER: 211}
# What the other runtime's own tools would give it. OpenVINO quantizes the data of int8 weights at
# run time by itself, and has no file that says so.
RIVALS = {
    "nbits.onnx": "int4.xml",
    "qdq.onnx": "int4.xml",
    "int4.xml": "qdq.onnx",
    "nf4.xml": "bnb4.onnx",
    "w8a8.onnx": "int8.xml",
}
ROUNDS = 40


def feeds_for(repository: str) -> Feeds:
    random = np.random.default_rng(0)
    if repository == ENCODER:
        ones = np.ones((1, 16), np.int64)
        words = random.integers(1000, 20000, ones.shape)
        return {"input_ids": words, "attention_mask": ones, "token_type_ids": 0 * ones}
    feeds = {"input_ids": np.array([[504]]), "attention_mask": np.ones((1, 33), np.int64)}
    feeds["position_ids"] = np.array([[32]])
    for name in (f"past_key_values.{i}.{part}" for i in range(30) for part in ("key", "value")):
        feeds[name] = random.normal(0, 0.3, (1, 3, 32, 64)).astype(np.float32)
    return feeds


def load(path: Path, feeds: Feeds) -> Callable[[], Any]:
    if path.suffix == ".xml":
        model = openvino.Core().compile_model(path, "CPU", {"INFERENCE_NUM_THREADS": 1})
        request = model.create_infer_request()
        return lambda: request.infer(feeds)
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    session = ort.InferenceSession(path, options)
    return lambda: session.run(None, feeds)


def time_against(converted: Path, rival: Path, feeds: Feeds) -> str:
    """The two take turns, and each counts with its least processor time."""
    runners = [load(converted, feeds), load(rival, feeds)]
    best = [np.inf, np.inf]
    for _ in range(ROUNDS):
        for side, run in enumerate(runners):
            start = time.process_time()
            run()
            best[side] = min(best[side], time.process_time() - start)
    return f"{best[0] / best[1]:.2f} of {1e3 * best[1]:.1f} ms"


def size(path: Path) -> int:
    files = [path, path.with_suffix(".bin")] if path.suffix == ".xml" else [path]
    return sum(file.stat().st_size for file in files)


def check(repository: str, variant: str, options: argparse.Namespace, scratch: Path) -> bool:
    def lowbit(*words: object) -> int:
        command = [options.lowbit, *map(str, words)]
        return subprocess.run(command, stdout=subprocess.DEVNULL, check=False).returncode

    def verify(other: Path) -> int:
        return lowbit("verify", source, other, "--samples", options.samples)

    source = language_files.quantized_file(repository, variant, options.cache)
    is_onnx = source.suffix == ".onnx"
    there = scratch / ("there.xml" if is_onnx else "there.onnx")
    back, report = scratch / f"back{source.suffix}", scratch / "report.json"
    exits = [lowbit("convert", source, "-o", there), lowbit("convert", there, "-o", back)]
    lowered = scratch / f"lowered{source.suffix}"
    exits.append(lowbit("lower", source, "-o", lowered, "--report", report))
    exits += [verify(lowered), verify(there)]
    if is_onnx:
        exits.append(verify(language_files.extended_file(source)))

    found = json.loads(report.read_text())
    counts = [found[f"{kind}_layers"] for kind in ("integer", "weight_only", "float")]
    weighted, attention = LAYERS[repository]
    wanted = [MERGED_LAYERS[repository], 0] if variant == "w8a8.onnx" else [0, weighted]
    ratios = [size(path) / size(source) for path in (lowered, there, back)]
    rival = language_files.quantized_file(repository, RIVALS[variant], options.cache)
    cells = [source.parent.name, variant, *counts, exits if any(exits) else "passed"]
    cells += [f"{size(source) / 1e6:.1f} MB", ", ".join(f"{ratio:.2f}" for ratio in ratios)]
    cells.append(time_against(there, rival, feeds_for(repository)))
    print("|", " | ".join(map(str, cells)), "|", flush=True)
    is_counted = counts == [*wanted, attention] and not found["unknown_ops"]
    return is_counted and not any(exits) and all(abs(ratio - 1) < 0.1 for ratio in ratios)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lowbit")
    parser.add_argument("--only", default="", help="a pattern for MODEL/FILE")
    parser.add_argument("--samples", default=4, type=int)
    parser.add_argument("--cache", default=Path.home() / ".cache/lowbit-language", type=Path)
    options = parser.parse_args()
    passed = []
    for repository in LAYERS:
        for variant in RIVALS:
            if re.search(options.only, f"{repository}/{variant}"):
                with tempfile.TemporaryDirectory() as scratch:
                    passed.append(check(repository, variant, options, Path(scratch)))
    return int(not passed or not all(passed))


if __name__ == "__main__":
    sys.exit(main())
