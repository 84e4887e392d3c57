"""Checks that includes between folders go one way, and that public headers need no private one.

Usage: check_includes.py [ROOT]

A .cc file may also include the folders inside its own, since it puts their parts together.
"""

import graphlib
import itertools
import re
import sys
from pathlib import Path

LAYERS = ("ir", "kernels", "passes", "tools")


def includes_of(file: Path) -> list[Path]:
    names = re.findall(r'^#include "lowbit/(.+/.+)"', file.read_text(), re.MULTILINE)
    return [Path(name) for name in names]


def find_faults(root: Path) -> list[str]:
    faults = []
    needs: dict[
        Path, dict[Path, Path]
    ] = {}  # By folder: each one that it needs, and for which file.
    for file in sorted(path for layer in LAYERS for path in (root / layer).rglob("*")):
        own = file.relative_to(root)
        for header in includes_of(file) if file.suffix in (".h", ".cc") else ():
            if LAYERS.index(header.parts[0]) > LAYERS.index(own.parts[0]):
                faults.append(f"{own} includes {header}, of a higher layer")
            assembles = own.suffix == ".cc" and own.parent in header.parents
            if header.parent != own.parent and not assembles:
                needs.setdefault(own.parent, {}).setdefault(header.parent, own)
    try:
        graphlib.TopologicalSorter(needs).prepare()
    except graphlib.CycleError as error:
        cycle = error.args[1]
        steps = (f"{needs[a][b]} needs {b}" for b, a in itertools.pairwise(cycle))
        faults.append("folders include each other: " + ", ".join(steps))

    public = {Path(name) for name in (root / "cmake/public_headers.txt").read_text().split()}
    for header in sorted(public | {Path("tools/api/lowbit.h"), Path("tools/api/rules.h")}):
        private = (other for other in includes_of(root / header) if other not in public)
        faults += [f"{header} is public, but includes {other}" for other in private]
    return faults


if __name__ == "__main__":
    sys.exit("\n".join(find_faults(Path(sys.argv[1] if sys.argv[1:] else "."))) or None)
