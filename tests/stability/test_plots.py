import subprocess
import sys

import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy import signal

from optax_ts import presets, schedules, stability


@pytest.fixture
def ax():
    """Axes that must render without a warning."""
    figure = Figure()
    yield figure.subplots()
    figure.draw_without_rendering()


@pytest.mark.parametrize(
    ("weights", "alpha", "beta"),
    [
        (presets.adams_bashforth2(), None, None),
        (presets.nesterov(0.9), [0.9, -1.9, 1], [-0.9, 1.9, 0]),
        ({"sigma1": 0.1}, [0.9, -1.9, 1], [0.1, 1, 0]),
    ],
)
def test_regions_match_nodepy(weights, alpha, beta, ax):
    multistep = pytest.importorskip("nodepy.linear_multistep_method")
    if alpha is None:
        method = multistep.Adams_Bashforth(2).__num__()
    else:
        method = multistep.LinearMultistepMethod(np.array(alpha), np.array(beta))
    rho, sigma = method.characteristic_polynomials()

    def stable(points):  # nodepy's z is -h.
        return np.array([multistep._root_condition(rho + sigma * h) for h in points])

    assert stability.plot_region(**weights, ax=ax) is ax
    corners = np.transpose([ax.get_xlim(), ax.get_ylim()])
    points = np.random.default_rng(0).uniform(*corners, (300, 2))
    expected = stable(points @ [1, 1j])
    assert 0.05 < expected.mean() < 0.95
    shaded = ax.collections[0].get_paths()[0]
    np.testing.assert_array_equal(shaded.contains_points(points), expected)
    real = np.linspace(0.003, 2, 100)
    np.testing.assert_array_equal(stability.is_stable(real, 1, **weights), stable(real))


def test_the_triangle_shows_the_path_and_its_failure(ax):
    ramp = schedules.rho0_ramp(1.9, 2.0, 1000)
    report = stability.check_schedule(0.105, 1, total_steps=5000, rho0=ramp, sigma1=0.1)
    assert stability.plot_triangle(report, ax=ax) is ax
    assert {tuple(xy) for xy in ax.patches[0].get_xy()} == {(-2, 1), (2, 1), (0, -1)}
    path, failure = (line.get_xydata() for line in ax.lines)
    np.testing.assert_allclose(path[[0, -1]], [[-1.795, 0.9105], [-1.895, 1.0105]], rtol=1e-5)
    assert failure[0, 1] == pytest.approx(1, abs=2e-4)


def test_the_rate_crosses_one_at_the_limit(ax):
    stability.plot_convergence_rate(
        0.1, np.linspace(1, 50, 491), sigma1=0, label="heavy ball", ax=ax
    )
    curvature, rate = ax.lines[0].get_data()
    assert curvature[rate < 1].max() == pytest.approx(38, abs=0.11)
    assert ax.get_legend().get_texts()[0].get_text() == "heavy ball"


@pytest.mark.parametrize("rho1", [-0.9, -0.95])
def test_the_frequency_response_matches_scipy(rho1, ax):
    stability.plot_frequency_response(rho1=rho1, sigma0=1.9, sigma1=-0.9, ax=ax)
    frequency, gain = ax.lines[0].get_data()
    _, response = signal.freqz(np.convolve([1.9, -0.9], [1, -1]), [1, -1.9, -rho1], frequency, fs=1)
    np.testing.assert_allclose(gain, np.abs(response), rtol=1e-4)


@pytest.mark.parametrize("plot", [stability.plot_region, stability.plot_frequency_response])
@pytest.mark.parametrize("weights", [{"rho0": 2}, {"sigma1": 1}, {"sigma1": -1}, {"sigma0": 0}])
def test_degenerate_methods_are_drawn(plot, weights, ax):
    plot(**weights, ax=ax)
    assert np.isfinite(ax.axis()).all()


def test_refuses_bad_shapes():
    with pytest.raises(ValueError, match="one method at a time"):
        stability.plot_region(rho0=[1.5, 1.9])
    with pytest.raises(ValueError, match="Pass a vector"):
        stability.plot_convergence_rate(0.1, 10.0)


def test_missing_matplotlib_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    with pytest.raises(ImportError, match=r"\[plot\] extra"):
        stability.plot_triangle()


def test_importing_loads_no_heavy_module_and_computes_nothing():
    program = (
        "import sys, optax; before = set(sys.modules); import optax_ts.stability;"
        "print(sorted({m.split('.')[0] for m in set(sys.modules) - before}"
        " & {'scipy', 'matplotlib', 'flax'}), len(sys.modules['jax'].live_arrays()))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "[] 0"


@pytest.mark.parametrize("sigma1", [-0.5, 0.5])
def test_the_poles_drawn_give_the_convergence_rate(sigma1):
    poles = stability.plot_poles(0.2, 3.0, sigma1=sigma1).collections[0].get_offsets()
    rate = stability.convergence_rate(0.2, 3.0, sigma1=sigma1)
    assert np.hypot(*poles.T).max() == pytest.approx(float(rate))


@pytest.mark.parametrize(
    ("curvature", "sigma1", "stable"),
    [(1.0, 0.9, True), (1.0, 1.0, False), (1.0, -1.0, False), (1.0, -1.1, False), (0.0, 0.0, True)],
)
def test_the_poles_take_the_colour_of_the_verdict(curvature, sigma1, stable):
    assert bool(stability.is_stable(0.1, curvature, sigma1=sigma1)) is stable
    colours = stability.plot_poles(0.1, curvature, sigma1=sigma1).collections[0].get_facecolors()
    assert all((red > blue) != stable for red, _, blue, _ in colours)
