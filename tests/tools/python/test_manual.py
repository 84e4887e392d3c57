"""Runs the Python of each page as one program, and checks its types against the stubs."""

import re
import shutil
from pathlib import Path

import pytest
from mypy import api as mypy

import lowbit

ROOT = Path(__file__).parents[3]
PROGRAMS = {
    page.stem.replace("-", "_"): "\n".join(blocks)
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if (blocks := re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}


@pytest.mark.parametrize("page", PROGRAMS)
def test_a_page_runs(page: str, tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    shutil.copy(ROOT / "tools/demo/fashion_cnn.onnx", tmp_path / "model.onnx")
    shutil.copy(ROOT / "tools/demo/fashion_cnn_float.onnx", tmp_path / "float.onnx")
    shutil.copy(ROOT / "tools/demo/images.npy", tmp_path)
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(PROGRAMS[page], names)
    if page == "python":
        (case,) = lowbit.golden_cases("rules.lowbit")
        names["test_rules"](case)


def test_the_pages_and_the_stubs_pass_mypy(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    assert {"README", "python", "tutorial"} <= PROGRAMS.keys()
    for page, program in PROGRAMS.items():
        (tmp_path / f"{page}.py").write_text(program)
    shutil.copytree(
        Path(lowbit.__file__).parent, tmp_path / "lowbit", ignore=shutil.ignore_patterns("*.so")
    )
    # These are slow to check, and not ours.
    (tmp_path / "mypy.ini").write_text(
        "[mypy]\ndisallow_untyped_defs = True\n"
        "[mypy-onnx.*,onnxruntime.*,pytest.*]\n"
        "follow_imports = skip\nignore_missing_imports = True\n"
    )
    monkeypatch.chdir(tmp_path)
    report, errors, status = mypy.run(["."])
    assert status == 0, report + errors
