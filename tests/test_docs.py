"""The Python in the README, the docs and the examples runs."""

import os
import re
import runpy
from pathlib import Path

import pytest
from matplotlib import pyplot

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page):
    """Returns a page's Python blocks, less those whose first line says what else they need."""
    found = re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)
    return [block for block in found if not block.startswith("# Needs")]


@pytest.mark.parametrize("page", list(filter(blocks, PAGES)), ids=lambda page: page.name)
def test_python_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for block in blocks(page):
        exec(compile(block, str(page), "exec"), namespace)
    pyplot.close("all")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text("utf-8")):
        assert (page.parent / target).exists(), target


def test_the_chain_example_fits_its_line():
    assert runpy.run_path(str(ROOT / "examples/chain.py"), run_name="__main__")["error"] < 0.02


@pytest.mark.cifar10
def test_the_cifar10_example_learns(cifar10_dir):
    example = runpy.run_path(str(ROOT / "examples/cifar10_nnx.py"))
    assert example["main"](os.fspath(cifar10_dir), epochs=1, train_size=5000) > 0.25
