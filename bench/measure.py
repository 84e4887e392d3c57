"""What the benchmark scripts share: their options, timing, and Markdown tables."""

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

# Turns off the peers' reports of their use, before they are imported.
os.environ.update(CI="true", ORT_DISABLE_TELEMETRY="1")

import onnxruntime as ort


def options(description: str | None, rounds: int = 5) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "--lowbit", type=os.path.abspath, default=Path(__file__).parent.parent / "build/bin/lowbit"
    )
    parser.add_argument("--rounds", type=int, default=rounds, help="how many times to measure")
    parser.add_argument("--seed", type=int, default=0)
    return parser


def milliseconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return (time.perf_counter() - start) * 1e3


def run(*command: str | Path) -> subprocess.CompletedProcess[str]:
    """Runs a program, and stops with its message if it fails."""
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        sys.exit(f"{' '.join(map(str, command))} exited with {result.returncode}:\n{result.stderr}")
    return result


def process_milliseconds(*command: str | Path) -> float:
    return milliseconds(lambda: run(*command))


def peak_mebibytes(*command: str | Path) -> float:
    """Resident memory, with mapped files. A child of Python would start at Python's own peak."""
    return int(run("time", "-f", "%M", *command).stderr.split()[-1]) / 1024


def inference(model: Path, optimize: bool, seed: int, threads: int = 0) -> Callable[[], object]:
    """One warmed-up run in ONNX Runtime, on seeded inputs whose unknown extents are 1."""
    settings = ort.SessionOptions()
    settings.log_severity_level = 3
    settings.intra_op_num_threads = threads
    if not optimize:
        settings.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = ort.InferenceSession(model, settings, providers=["CPUExecutionProvider"])
    random = np.random.default_rng(seed)
    inputs = {
        port.name: random.standard_normal(
            [n if isinstance(n, int) else 1 for n in port.shape], np.float32
        )
        for port in session.get_inputs()
    }
    session.run(None, inputs)
    return lambda: session.run(None, inputs)


def print_row(*cells: object) -> None:
    print(
        "|",
        " | ".join(f"{c:,.1f}" if isinstance(c, float) else str(c) for c in cells),
        "|",
        flush=True,
    )


def print_header(*titles: str) -> None:
    print_row(*titles)
    print("|---" + "|--:" * (len(titles) - 1) + "|")
