"""Lowers random QDQ graphs, and checks the written files in ONNX Runtime and OpenVINO.

    random_graphs.py LOWBIT --seed N --count N [--targets a,b] [--keep DIR] [--strict] [--verbose]

Nothing here uses lowbit's evaluator. The reference is the original graph in ONNX Runtime with its
optimizer off. What a tie may change is measured: the reference is run again with the input of each
quantizer nudged by a sliver of a step, and an element may move only about as far as it moves then.

A finding is blamed on one of:

    lowbit   The file is wrong or invalid, lowbit refused the graph, or --verify raised an alarm.
    exposed  The runtime gets the original right, but a fault of its own breaks the lowered file.
    runtime  The runtime gets the original wrong too, or its kernels for u8 with i8 saturate.

The first kind fails the run, and with --strict the second too; --verbose prints all three. With
--keep, each failure is shrunk and saved as NAME.onnx, beside NAME.npz and NAME.second.npz with the
inputs "in:x" and the right outputs "out:y".
"""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from generator import Generator
from onnx import helper
from reference import Reference, trace
from runners import Array, Case, declare, make_model, openvino_runner, ort_runner

TARGETS = (
    "onnx",
    "onnx-vnni",
    "onnxruntime-fast",
    "integer-only",
    "scale-shift",
    "openvino",
    "openvino-fast",
)


@dataclass(frozen=True)
class Finding:
    blame: str
    target: str
    kind: str
    detail: str


def gist(output: str) -> str:
    """Returns lowbit's message on one line, without the summary and the end-to-end figures."""
    lines = output[max(0, output.find("Verification")) :].splitlines()
    kept = (line for line in lines if "SQNR" not in line and not line.endswith("identical"))
    return " ".join(" ".join(kept).split())[:400]


def check(lowbit: str, reference: Reference, target: str, folder: Path) -> Iterator[Finding]:
    source, report = folder / "in.onnx", folder / "report.json"
    as_ir = target.startswith("openvino")
    written = folder / ("out.xml" if as_ir else "out.onnx")
    onnx.save(reference.case.model, source)
    command = [lowbit, "lower", str(source), "-o", str(written), "--target", target]
    command += ["--threads", "1", "--report", str(report)]
    command += ["--skip", "round-padded-zero-point"]  # No nudge of a quantizer stands for it.

    def lower(*options: str) -> tuple[int, str]:
        done = subprocess.run([*command, *options], capture_output=True, text=True, timeout=120)
        return done.returncode, gist(done.stdout + done.stderr)

    verify = ["--verify"]
    for name, value in reference.case.feeds[1].items():
        np.save(folder / f"{name}.npy", value)
        verify += ["--input", f"{name}={folder / name}.npy"]
    code, message = lower(*verify)
    if code not in (0, 3):
        verify_code, verify_message = code, message
        code, message = lower()
        if code:
            if "OpenVINO has no" not in message:  # A documented refusal.
                yield Finding("lowbit", target, f"exit-{code}", message)
            return
        yield Finding("lowbit", target, f"verify-exit-{verify_code}", verify_message)
    elif code:
        yield Finding("lowbit", target, "verify-incomplete", message)

    if not as_ir:
        try:
            onnx.checker.check_model(str(written), full_check=True)
        except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
            yield Finding("lowbit", target, "checker", " ".join(str(error).split())[:300])

    runner = openvino_runner if as_ir else ort_runner
    facts = json.loads(report.read_text())
    rescaled = (facts.get("integer_only") or {}).get("rescaled", [])
    steps = 1e-3 + max((quantizer["error"] for quantizer in rescaled), default=0)  # As it admits.
    if target == "onnxruntime-fast" and facts["lossy"]:
        steps += 0.25

    def mismatch(path: Path, optimize: bool) -> tuple[str, str] | None:
        return reference.mismatch(lambda: runner(str(path), optimize), steps)

    optimized = mismatch(written, True)
    plain = mismatch(written, False) if optimized or not as_ir else None
    if not (found := plain or optimized):
        return
    saturates = (target in ("onnx-vnni", "scale-shift") or "fast" in target) and any(
        (layer["sums"] or {}).get("pairs_can_saturate")
        or (layer["input"], layer["weights"]) == ("i8", "u8")
        for layer in facts["layers"]
        if layer["integer"]
    )
    if saturates and found[0] == "value":
        yield Finding("runtime", target, "saturation", found[1])
    elif plain and not as_ir:
        yield Finding("lowbit", target, *plain)
    elif mismatch(source, True):
        yield Finding("runtime", target, *found)
    elif plain and "plugin.cpp" not in plain[1]:  # Else the IR was read, but the plug-in gave up.
        yield Finding("lowbit", target, *plain)
    else:
        yield Finding("exposed", target, *(optimized or found))


def cut(case: Case, outputs: list[onnx.ValueInfoProto], inputs: dict[str, list[Array]]) -> Case:
    """Returns the part of a case that computes `outputs`, with `inputs` as further inputs."""
    graph = case.model.graph
    needed, nodes = {y.name for y in outputs}, []
    for node in reversed(graph.node):
        if (needed - inputs.keys()).intersection(node.output):
            nodes.append(node)
            needed.update(node.input)
    declared = [x for x in graph.input if x.name in needed]
    for name, samples in inputs.items():
        declared.append(declare(name, samples, dynamic=False))
        dims = declared[-1].type.tensor_type.shape.dim
        for dim, size in zip(dims, samples[1].shape, strict=True):
            if dim.dim_value != size:
                dim.Clear()
    constants = [t for t in graph.initializer if t.name in needed]
    part = helper.make_graph(nodes[::-1], "shrunk", declared, outputs, constants)
    feeds = [
        {x.name: inputs[x.name][i] if x.name in inputs else feed[x.name] for x in declared}
        for i, feed in enumerate(case.feeds)
    ]
    return Case(make_model(part, case.model.opset_import[0].version), feeds)


def shrink(case: Case, fails: Callable[[Case], bool]) -> Case:
    """Ends the graph at the first value that fails, and then starts it as late as possible."""
    live = {x.name for x in case.model.graph.input}
    names = []
    for node in case.model.graph.node:
        if live.intersection(node.input):
            live.update(node.output)
            if node.op_type not in ("QuantizeLinear", "Clip", "Shape") and len(node.output) == 1:
                names.append(node.output[0])
    values = {k: v for k, v in trace(case, names).items() if v[0].dtype.kind == "f"}
    dynamic = any(x.shape != case.feeds[1][name].shape for name, x in case.feeds[0].items())
    for name, samples in values.items():
        if fails(smaller := cut(case, [declare(name, samples, dynamic)], {})):
            case = smaller
            break
    for name in [y.name for y in case.model.graph.output]:
        rest = [y for y in case.model.graph.output if y.name != name]
        if rest and fails(smaller := cut(case, rest, {})):
            case = smaller
    for name, samples in reversed(values.items()):
        graph = case.model.graph
        inner = any(name in node.input for node in graph.node)
        inner = inner and all(y.name != name for y in graph.output)
        if inner and fails(smaller := cut(case, list(graph.output), {name: samples})):
            case = smaller
    return case


def save(case: Case, stem: Path) -> None:
    onnx.save(case.model, f"{stem}.onnx")
    outputs = Reference(case).outputs
    for i, suffix in enumerate(("", ".second")):
        arrays: dict[str, Any] = {f"in:{name}": x for name, x in case.feeds[i].items()}
        for y, value in zip(case.model.graph.output, outputs[i], strict=True):
            arrays[f"out:{y.name}"] = value
        np.savez(f"{stem}{suffix}.npz", **arrays)


def fails_run(finding: Finding, args: argparse.Namespace) -> bool:
    return finding.blame == "lowbit" or (args.strict and finding.blame == "exposed")


def run_seed(seed: int, targets: Sequence[str], args: argparse.Namespace) -> list[Finding] | None:
    """Returns the findings for one seed, or None if its graph is not valid to begin with."""
    try:
        case = Generator(seed).case()
        onnx.checker.check_model(case.model, full_check=True)
        reference = Reference(case)
    except Exception:  # noqa: BLE001 - As in `mismatch`.
        return None
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        findings = [f for t in targets for f in check(args.lowbit, reference, t, folder)]
        wanted = [f for f in findings if fails_run(f, args)]
        for first in {f.kind: f for f in reversed(wanted)}.values() if args.keep else ():

            def fails(part: Case, like: Finding = first) -> bool:
                found = check(args.lowbit, Reference(part), like.target, folder)
                return any((f.blame, f.kind) == (like.blame, like.kind) for f in found)

            save(shrink(case, fails), args.keep / f"{seed}-{first.target}-{first.kind}")
    return findings


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("lowbit")
    parser.add_argument("--seed", type=int, default=0, help="the first graph's; each next adds 1")
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--targets", type=lambda text: text.split(","), default=TARGETS)
    parser.add_argument("--keep", type=Path, help="a folder for shrunk failures")
    parser.add_argument("--verbose", action="store_true", help="also print the runtimes' faults")
    parser.add_argument("--strict", action="store_true", help="fail on exposed faults too")
    args = parser.parse_args()
    if args.keep:
        args.keep.mkdir(parents=True, exist_ok=True)

    counts: Counter[str] = Counter()
    worker = ProcessPoolExecutor(1)  # So that a crash of a runtime ends only one seed.
    for seed in range(args.seed, args.seed + args.count):
        try:
            findings = worker.submit(run_seed, seed, args.targets, args).result()
        except BrokenProcessPool:
            worker = ProcessPoolExecutor(1)
            findings = [Finding("runtime", "any", "crash", "a runtime ended the process")]
        counts["invalid" if findings is None else "graphs"] += 1
        counts.update({f.blame for f in findings or ()})
        for f in findings or ():
            if fails_run(f, args) or args.verbose:
                print(f"seed {seed} {f.blame} {f.target} {f.kind}: {f.detail}", flush=True)
    worker.shutdown()
    print(
        f"{counts['graphs']} graphs x {len(args.targets)} targets: {counts['lowbit']} failed, "
        f"{counts['exposed']} exposed a runtime's fault, {counts['runtime']} hit one anyway "
        f"({counts['invalid']} more were invalid)"
    )
    return int(bool(counts["lowbit"] or (args.strict and counts["exposed"])))


if __name__ == "__main__":
    sys.exit(main())
