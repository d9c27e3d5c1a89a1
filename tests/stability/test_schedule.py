import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from optax_ts import schedules, stability

pytestmark = pytest.mark.usefixtures("strict")


@pytest.mark.parametrize(
    ("sigma1", "rate", "step"), [(0.1, 0.0105, 990), (0.1, 1e-9, 1000), (0, 0.01, 1000)]
)
def test_the_printed_ramp_fails_by_step_1000(sigma1, rate, step):
    report = stability.check_schedule(
        schedules.halving_rate(rate, 7800),
        1.0,
        total_steps=60_000,
        rho0=schedules.rho0_ramp(1.9, 2.0, 1000),
        sigma0=schedules.sigma0_ramp(1.0, 1.5, 10_000),
        sigma1=sigma1,
    )
    assert (bool(report), int(report.first_step), report.condition) == (False, step, "(10a)")
    assert str(report).startswith(f"unstable at step {step}, where (10a) fails")
    assert "(7c)  first fails at step 1000" in str(report)


@pytest.mark.parametrize(
    "schedule",
    [
        optax.linear_schedule(0.0, 9.9, 99),
        lambda step: 0.1 * step,
        lambda step: 0.1 if step < 39 else 5,
        lambda step: math.floor(step) / 10,
        lambda step: np.interp(step, [0, 100], [0, 10]),
        lambda step: {39: jnp.array(5.0)}.get(step, 0.1),
    ],
)
def test_takes_optax_and_plain_python_schedules(schedule):
    report = stability.check_schedule(schedule, lambda _: 0.99, total_steps=100, sigma1=0)
    assert (int(report.first_step), report.condition) == (39, "(10b)")


def test_rates_that_start_at_zero_or_fade_away_are_stable():
    warm_up = optax.warmup_cosine_decay_schedule(0.0, 0.1, 10, 100)
    for schedule in (warm_up, lambda step: 0.1**step):
        report = stability.check_schedule(schedule, 1, total_steps=100, rho1=lambda _: -0.9)
        assert (bool(report), int(report.first_step), report.condition) == (True, -1, None)
        assert str(report).startswith("stable at all 100 steps")


def test_sees_a_change_in_what_a_schedule_reads():
    def schedule(step):
        return rate

    for rate in (1.0, 5.0):
        assert bool(stability.check_schedule(schedule, 1, total_steps=100)) is (rate == 1)


def test_a_double_root_without_curvature_breaks_7c():
    assert stability.check_schedule(0.1, 0, total_steps=100, rho0=2).condition == "(7c)"


def test_a_falling_sigma0_is_reported_but_stable():
    report = stability.check_schedule(0.1, 1, total_steps=100, sigma0=lambda k: 1 - (k >= 7) / 2)
    assert report.stable
    assert "(11b) first fails at step 7" in str(report)


def test_broadcasts_runs_as_vmap_does():
    def check(slope):
        return stability.check_schedule(0.1, lambda step: slope * step, total_steps=100, sigma1=0)

    slopes = jnp.array([0.1, 0.7, 3.0])
    for report in (check(slopes), jax.jit(jax.vmap(check))(slopes)):
        assert report.first_step.tolist() == [-1, 55, 13]
        assert "55" in str(report)
    with pytest.raises(ValueError, match="Pick one"):
        _ = report.condition
    constants = stability.check_schedule(slopes, 2, total_steps=100, rho0=lambda _: 1.5, sigma1=0)
    assert constants.first_step.tolist() == [-1, -1, 0]


def test_rates_have_gradients():
    def worst(rate):
        report = stability.check_schedule(
            lambda k: rate * (k + 1), 1, total_steps=2, rho0=1, sigma1=0
        )
        return report.steps.convergence_rate.max()

    assert float(jax.grad(worst)(1.5)) == pytest.approx(2)


def test_refuses_bad_input_and_lets_a_schedules_own_error_out():
    with pytest.raises(ValueError, match="total_steps is 0"):
        stability.check_schedule(0.1, 1, total_steps=0)
    with pytest.raises(ValueError, match=r"learning_rate\[6\] is -1"):
        stability.check_schedule(lambda step: 5 - step, 1, total_steps=100)
    with pytest.raises(IndexError):
        stability.check_schedule(lambda step: [0.1][step], 1, total_steps=100)
