"""The pages for contributors lead to files that exist."""

import re

import pytest
from support import ROOT


@pytest.mark.parametrize("page", ["architecture.md", "contributing.md", "gpu-kernels.md"])
def test_every_path_exists(page):
    paths = re.findall(r"`([\w/]+(?:\.py|/))`", (ROOT / "docs" / page).read_text())
    known = [
        f"/{path}{'/' * path.is_dir()}"
        for top in ("src", "tests", "tools", "benchmarks")
        for path in (ROOT / top, *(ROOT / top).rglob("*"))
    ]
    assert paths and [path for path in paths if not any(each.endswith(f"/{path}") for each in known)] == []
