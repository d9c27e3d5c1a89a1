"""The Python in the README and the docs runs, and prints what the page says."""

import re
from pathlib import Path

import pytest
from matplotlib import pyplot

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *sorted(ROOT.glob("docs/**/*.md"))]
LONG = "tasks", "comparing", "start", "large-models"
NUMBER = re.compile(r"(-?\d+\.?\d*)")


def name(page):
    return page.relative_to(ROOT).as_posix()


def blocks(page):
    """Returns each Python block with the text block right after it, less those that need more."""
    pattern = r"^```python\n(.*?)^```(?:\s*^```text\n(.*?)^```)?"
    found = re.findall(pattern, page.read_text("utf-8"), re.DOTALL | re.MULTILINE)
    return [(code, text) for code, text in found if not code.startswith("# Needs")]


def parts(text):
    pieces = NUMBER.split(text.strip())
    return pieces[::2], list(map(float, pieces[1::2]))


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=name(page), marks=[pytest.mark.long] * (page.stem in LONG))
        for page in filter(blocks, PAGES)
    ],
)
def test_python_blocks_run_and_print_what_is_shown(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for code, shown in blocks(page):
        exec(compile(code, str(page), "exec"), namespace)
        last_lines = capsys.readouterr().out.splitlines()[-len(shown.splitlines()) :]
        assert bool(shown) == ("print(" in code), code
        if shown:
            words, numbers = parts("\n".join(last_lines))
            assert words == parts(shown)[0], last_lines
            assert numbers == pytest.approx(parts(shown)[1], rel=0.005), last_lines
    pyplot.close("all")


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_links_and_named_scripts_exist(page):
    text = page.read_text("utf-8")
    for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", text):
        assert (page.parent / target).exists(), target
    for path in re.findall(r"\b(?:benchmarks|examples)/[\w./-]*\w", text):
        assert (ROOT / path).exists(), path
