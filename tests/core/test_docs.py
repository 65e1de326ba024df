import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import toy

ROOT = Path(__file__).parent.parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.slow
def test_the_quick_start_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = toy.mlp(tmp_path / "model.onnx")
    np.savez("samples.npz", x=toy.normal(8, 32))
    blocks = dict(re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs/tuning.md").read_text(encoding="utf-8"), re.DOTALL))
    for line in blocks["sh"].splitlines():
        toy.cli_json(*shlex.split(line)[1:])
    names = {}
    exec(blocks["python"], names)
    assert toy.error(toy.reference(path, names["samples"][:1]), [names["outputs"]]) < 0.05
    assert np.load("outputs.npz")["y"].shape == (8, 10)
