"""Prints the translation units that hold the given sources, for clang-tidy.

Usage: lint_units.py COMPILE_COMMANDS SOURCE...

It also leaves one command a file in COMPILE_COMMANDS: kernels/isa/ is compiled for each instruction
set, and checking it once is enough.
"""

import json
import re
import sys
from collections import Counter
from pathlib import Path

database = Path(sys.argv[1])
commands = {command["file"]: command for command in reversed(json.loads(database.read_text()))}
database.write_text(json.dumps(list(commands.values())))

unit_of = {
    Path(source).resolve(): unit
    for unit in commands
    for source in re.findall(r'^#include "(.+\.cc)"', Path(unit).read_text(), re.MULTILINE)
}
units = Counter(unit_of.get(Path(source).resolve(), source) for source in sys.argv[2:])
for unit, _ in units.most_common():  # The longest start first.
    print(unit)
