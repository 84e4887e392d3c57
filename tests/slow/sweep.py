"""Runs single ops in lowbit and in its peers. `onnx_sweep.py` and `openvino_sweep.py` list the ops.

Peers have faults of their own and disagree with one another. So a result of lowbit's counts as a
fault only if no peer gives it, and a written file only if its runtime gets the source right.
"""

import itertools
import re
import subprocess
import sys
import tempfile
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort
import openvino as ov
from onnx.reference import ReferenceEvaluator

Feeds = dict[str, Any]
Outputs = list[Any]
Runtime = Callable[[Path, Feeds], Outputs]
RANDOM = np.random.default_rng(0)
CORE = ov.Core()
# No narrower types and no rewrites of its own.
EXACT = {"INFERENCE_PRECISION_HINT": "f32", "LP_TRANSFORMS_MODE": "NO", "INFERENCE_NUM_THREADS": 1}


@dataclass
class Case:
    label: str
    save: Callable[[Path], Path]  # Writes the model into a folder.
    feeds: Feeds


def data(*shape: int, dtype: Any = np.float32, low: float = -4, high: float = 4) -> Any:
    return np.asarray(RANDOM.uniform(low, high, shape)).astype(dtype)


def ints(*values: Any) -> Any:
    return np.array(values, np.int64)


def grid(**choices: Iterable[Any]) -> Iterator[dict[str, Any]]:
    """Every combination. None leaves a key out."""
    for values in itertools.product(*choices.values()):
        yield {key: value for key, value in zip(choices, values, strict=True) if value is not None}


def rounded(value: Any) -> Any:
    return np.round(value.ravel()[:12].astype(np.float64), 3).tolist()


def describe(value: Any) -> str:
    if not isinstance(value, np.ndarray):
        return str(value)
    return f"{value.dtype}{list(value.shape)}" + (f"={rounded(value)}" if value.size < 5 else "")


def onnxruntime(path: Path, feeds: Feeds) -> Outputs:
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    return list(ort.InferenceSession(path, options).run(None, feeds))


def reference(path: Path, feeds: Feeds) -> Outputs:
    return list(ReferenceEvaluator(str(path)).run(None, feeds))


def openvino(path: Path, feeds: Feeds) -> Outputs:
    compiled = CORE.compile_model(path, "CPU", EXACT)
    return list(compiled({p: feeds[p.any_name] for p in compiled.inputs}).to_tuple())


def openvino_reference(path: Path, feeds: Feeds) -> Outputs:
    model = CORE.read_model(path)
    results = ov.TensorVector([ov.Tensor(port.element_type, [0]) for port in model.outputs])
    inputs = ov.TensorVector([ov.Tensor(feeds[port.any_name].copy()) for port in model.inputs])
    if not model.evaluate(results, inputs):
        raise RuntimeError("it has no reference implementation")
    return [result.data.copy() for result in results]


def attempt(runtime: Runtime, path: Path, feeds: Feeds) -> Outputs | str:
    try:
        return [np.asarray(value) for value in runtime(path, feeds)]
    except Exception as error:  # noqa: BLE001 (A runtime refuses in many ways.)
        return " ".join(str(error).split())[-160:] or "refused"


def same(found: Outputs | str, wanted: Outputs | str) -> bool:
    if isinstance(found, str) or isinstance(wanted, str):
        return False
    for a, b in zip(found, wanted, strict=True):
        tolerance = 2e-3 if b.dtype == np.float16 else 2e-5 if b.dtype.kind == "f" else 0
        if a.shape != b.shape or not np.allclose(a, b, tolerance, tolerance, equal_nan=True):
            return False
    return True


def show(result: Outputs | str) -> str:
    if isinstance(result, str):
        return result
    return " ".join(f"{list(value.shape)} {rounded(value)}" for value in result)


class Sweep:
    def __init__(self, program: str, scratch: Path, peers: list[Runtime]) -> None:
        self.program = program
        self.scratch = scratch
        self.peers = peers

    def lowbit(self, *words: object) -> str:
        command = [self.program, *map(str, words)]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode:
            raise RuntimeError(f"exit {done.returncode}: {done.stderr}")
        return done.stdout

    def run(self, path: Path, feeds: Feeds) -> Outputs:
        flags = []
        for name, value in feeds.items():
            np.save(file := self.scratch / f"{name}.npy", value)
            flags += ["--input", f"{name}={file}"]
        listing = self.lowbit("run", path, "-o", self.scratch / "outputs", *flags)
        return [np.load(file) for file in re.findall(r" in (.*)$", listing, re.MULTILINE)]

    def convert(self, path: Path, suffix: str) -> Path:
        self.lowbit("convert", path, "-o", out := self.scratch / f"out{suffix}")
        return out

    def check(self, case: Case) -> tuple[str, list[str]]:
        """The verdict, and what led to it."""
        path = case.save(self.scratch)
        theirs = {peer.__name__: attempt(peer, path, case.feeds) for peer in self.peers}
        ours = attempt(self.run, path, case.feeds)
        notes = [f"{who}: {show(result)}" for who, result in {"lowbit": ours, **theirs}.items()]
        ran = [result for result in theirs.values() if not isinstance(result, str)]
        if not ran:
            return "no peer runs it", []
        if isinstance(ours, str):
            text = attempt(lambda p, _: [self.convert(p, ".lowbit").read_text()], path, {})
            if "opaque(" in str(text):
                return "opaque", []
            return ("FAULT: refused" if len(ran) > 1 else "refused, as by all peers but one"), notes
        agreeing = sum(same(ours, result) for result in ran)
        if not agreeing:
            return "FAULT: no peer agrees", notes
        for suffix, runtime in ((".onnx", onnxruntime), (".xml", openvino)):
            try:
                written = attempt(runtime, self.convert(path, suffix), case.feeds)
            except RuntimeError:
                return f"agree, but {suffix} cannot hold it", []
            if not same(written, ours):
                own = theirs.get(runtime.__name__)
                notes.append(f"written: {show(written)}")
                if own is None or same(own, ours):
                    return f"FAULT: as {suffix}", notes
                if isinstance(own, str) and isinstance(written, str):
                    return f"agree, but the runtime of {suffix} runs neither file", []
                return f"its runtime gets the source wrong, and the {suffix} too", notes
        if any(sum(same(a, b) for b in ran) > agreeing for a in ran):
            return "outvoted", notes
        return "agree", []


JOBS: list[tuple[Sweep, Case]] = []  # Workers inherit it.


def check(index: int) -> tuple[str, list[str]]:
    sweep, case = JOBS[index]
    return sweep.check(case)


def verdicts() -> Iterator[tuple[str, list[str]]]:
    """Peers crash on some cases, so they run in a worker. A fresh one tries the case again."""
    done = 0
    while (first := done) < len(JOBS):
        with ProcessPoolExecutor(1, get_context("fork")) as worker:
            try:
                for done in range(first, len(JOBS)):
                    yield worker.submit(check, done).result()
                return
            except BrokenProcessPool:
                if done == first:
                    yield "a peer crashes", ["(no results)"]
                    done += 1


def main(cases: Iterable[Case], peers: list[Runtime], disputed: dict[str, str]) -> int:
    """`disputed` gives, by a pattern of labels, the reason why lowbit follows no peer."""
    warnings.simplefilter("ignore")
    pattern = sys.argv[2] if len(sys.argv) > 2 else ""
    counts: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as scratch:
        sweep = Sweep(sys.argv[1], Path(scratch), peers)
        JOBS.extend((sweep, case) for case in cases if re.match(pattern, case.label))
        for (_, case), (verdict, notes) in zip(JOBS, verdicts(), strict=True):
            reasons = [why for labels, why in disputed.items() if re.match(labels, case.label)]
            if reasons and verdict.startswith("FAULT"):
                counts[f"disputed: {reasons[0]}"] += 1
                continue
            counts[verdict] += 1
            if notes:
                print(f"{verdict}: {case.label}", *notes, sep="\n    ", flush=True)
    for verdict, count in sorted(counts.items()):
        print(f"{count:5} {verdict}")
    return int(not counts or any(verdict.startswith("FAULT") for verdict in counts))
