import jax
import numpy as np
import pytest

from optax_ts import stability

pytestmark = pytest.mark.usefixtures("strict")


def failures(report):
    return {name for name in report._fields[2:] if not getattr(report, name)}


def test_matches_the_printed_formulas(x64):
    rho0, rho1, sigma0, sigma1, h = np.random.default_rng(0).uniform(-2, 2, (5, 1000))
    h = np.abs(h)
    report = stability.check_conditions(h, 1, rho0=rho0, rho1=rho1, sigma0=sigma0, sigma1=sigma1)
    expected = {
        "zero_stable": [np.abs(np.roots([1, -a, -b])).max() for a, b in np.c_[rho0, rho1]],
        "rho_gamma2": -rho1,
        "rho_gamma1": -rho0 / (1 - rho1),
        "gamma2": -rho1 + h * sigma1,
        "gamma1": (-rho0 + h * sigma0) / (1 - rho1 + h * sigma1),
    }
    for name, value in expected.items():
        np.testing.assert_allclose(getattr(report, name).value, value, rtol=1e-9)
        np.testing.assert_array_equal(getattr(report, name).holds, np.abs(value) < 1)
    np.testing.assert_array_equal(report.stable, report.gamma1.holds & report.gamma2.holds)


@pytest.mark.parametrize(
    ("h", "weights", "stable", "failed"),
    [
        (1e-9, {"sigma0": 0.1, "rho1": -0.9}, True, set()),
        (0, {}, True, {"normalized"}),
        (4, {}, False, {"normalized", "gamma1"}),
        (0.5, {"sigma1": 0.5}, False, {"normalized", "gamma2"}),
        (0, {"rho0": 2}, False, {"normalized", "zero_stable"}),
        (1, {"rho0": 2}, False, {"normalized", "zero_stable", "gamma2"}),
        (1, {"rho0": 1, "rho1": -0.5}, True, {"consistent"}),
        (1, {"rho0": 1, "sigma0": 0.4, "sigma1": 0.6}, True, {"sigma0_dominant"}),
        (1, {"rho0": 1, "previous_sigma0": 1.1}, True, {"sigma0_nondecreasing"}),
    ],
)
def test_names_what_fails(h, weights, stable, failed):
    weights = {"sigma1": 0.0} | weights
    report = stability.check_conditions(h, 1, **weights)
    assert (bool(report), failures(report)) == (stable, failed)


def test_every_consistent_method_is_exactly_on_the_edge_of_9b():
    momentum = np.linspace(-0.99, 0.99, 199)
    report = jax.jit(stability.check_conditions)(0.1, 1.0, rho0=1 + momentum, rho1=-momentum)
    assert (report.rho_gamma1.holds & report.consistent.holds & report.zero_stable.holds).all()
    np.testing.assert_allclose(report.rho_gamma1.value, -1, rtol=2e-7)


def test_prints_one_method_or_many():
    lines = str(stability.check_conditions(0.1, 5, sigma1=0.5)).splitlines()
    assert lines[0].startswith("unstable, convergence rate 1.072")
    assert lines[6] == "(10a) fails  Gamma2 is 1.15; wanted in (-1, 1)"
    assert str(stability.check_conditions([1, 2, 5], 1)).startswith("unstable in 1 of 3")
