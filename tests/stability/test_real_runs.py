"""The predictions, against the optimizer itself on quadratics."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from optax_ts import presets, stability, two_step

pytestmark = pytest.mark.usefixtures("x64")

CURVATURE = 7.0
METHODS = [
    {},
    {"sigma1": 0.0},
    {"rho0": 1.0},
    {"sigma1": 0.1},
    {"sigma1": 0.5},
    {"rho0": 1.5, "rho1": -0.6, "sigma1": 0.2},
    {"rho0": 2.1, "sigma0": 2.0, "sigma1": -1.0},
    presets.nesterov(0.9),
    presets.adams_bashforth2(),
]


def errors(learning_rates, weights, steps):
    """Return the distance from the minimum, for each rate and step."""

    def run(learning_rate):
        # As schedules, because `two_step` refuses constant weights that break (7c).
        constants = jax.tree.map(optax.constant_schedule, weights)
        optimizer = two_step(learning_rate, **constants)

        def step(carry, _):
            u, state = carry
            updates, state = optimizer.update(CURVATURE * u, state, u)
            return (optax.apply_updates(u, updates), state), jnp.abs(u)

        return jax.lax.scan(step, (jnp.ones(()), optimizer.init(jnp.ones(()))), length=steps)[1]

    return np.asarray(jax.vmap(run)(learning_rates))


@pytest.mark.parametrize("weights", METHODS, ids=str)
def test_runs_converge_below_the_limit_and_diverge_above_at_the_predicted_rate(weights):
    rates = stability.max_learning_rate(CURVATURE, **weights) * jnp.array([0.3, 0.99, 1.01])
    error = errors(rates, weights, 15_000)
    assert error[1, -100:].max() < 0.01
    assert not error[2, -100:].max() < 100
    for run, predicted in zip(
        error, stability.convergence_rate(rates, CURVATURE, **weights), strict=True
    ):
        # Fit the peaks, before they leave the range of float64.
        peaks = run.reshape(-1, 25).max(axis=1)
        peaks = peaks[(peaks > 1e-250) & (peaks < 1e250)][1:]
        slope = np.polyfit(25 * np.arange(len(peaks)), np.log(peaks), 1)[0]
        # The logarithm is the sharper test: any rate near 1 is within 1% of any other.
        assert slope == pytest.approx(np.log(float(predicted)), rel=0.01)


def test_a_method_that_breaks_7c_needs_its_least_rate():
    weights = {"rho0": 2.1, "sigma0": 2.0, "sigma1": -1.0}
    rates = stability.min_learning_rate(CURVATURE, **weights) * jnp.array([0.99, 1.01])
    below, above = errors(rates, weights, 15_000)[:, -100:].max(axis=1)
    assert below > 100
    assert above < 0.01


def test_stable_frozen_steps_can_diverge_together():
    def rate(step):
        return jnp.where(step % 2, 0.05, 0.5)

    assert stability.check_schedule(rate, CURVATURE, total_steps=100, sigma1=0.0)
    optimizer, u = two_step(rate, sigma1=0.0), jnp.ones(())
    state, update = optimizer.init(u), jax.jit(optimizer.update)
    for _ in range(100):
        updates, state = update(CURVATURE * u, state, u)
        u += updates
    assert abs(u) > 1e6
