"""The sliders of the stability explorer do what the notebook says."""

import json
from pathlib import Path

import pytest

pytestmark = pytest.mark.long
NOTEBOOK = Path(__file__).parents[1] / "notebooks" / "2_stability_explorer.ipynb"


@pytest.fixture(scope="module")
def notebook():
    cells = json.loads(NOTEBOOK.read_bytes())["cells"]
    _, explore, sliders, *_ = ("".join(c["source"]) for c in cells if c["cell_type"] == "code")
    namespace = {}
    exec(explore, namespace)
    exec(sliders, namespace)
    return namespace


@pytest.mark.parametrize(
    ("moves", "beyond"),
    [
        ({}, None),
        ({"sigma1": 99}, "top"),
        ({"sigma1": -99}, "left"),
        ({"sigma1": -0.5, "rate": 3.2}, "right"),
    ],
)
def test_the_point_leaves_through_the_edge_that_the_text_names(notebook, moves, beyond):
    controls, picture = notebook["controls"], notebook["picture"]
    before = bytes(picture.value)
    for name, value in ({"sigma1": 0.1, "rate": 0.1} | moves).items():
        controls[name].value = value  # A slider stops at its end.
    assert not moves or bytes(picture.value) != before

    figure = notebook["explore"](**{name: control.value for name, control in controls.items()})
    triangle, poles = figure.axes[:2]
    c1, c2 = triangle.collections[0].get_offsets()[-1]
    gaps = {"top": c2 - 1, "left": -1 - c1 - c2, "right": c1 - 1 - c2}
    assert [edge for edge, gap in gaps.items() if gap > 0.05] == [beyond] * bool(beyond)
    ((red, _, blue, _),) = poles.collections[0].get_facecolors()
    assert (red > blue) == figure.get_suptitle().startswith("unstable") == bool(beyond)
