"""The two studies of the paper's method: who takes part, at what size, and the verdicts."""

import functools
from collections.abc import Callable
from typing import Any

import optax
from jax.typing import ArrayLike

import optax_ts
from optax_ts.training import catalogue, optimizers
from optax_ts.training.checks import choose
from optax_ts.training.comparison import measures
from optax_ts.training.optimizers import Contender, Factory, RunLength, algorithm2, halving

# The options of each network's comparison.
_FULL: dict[str, Any] = {"trials": 5, "seeds": 5}
_REDUCED: dict[str, Any] = {"trials": 4, "seeds": 4, "validation_size": 2000, "batch_size": 64}
SIZES: dict[tuple[str, str], dict[str, dict[str, Any]]] = {
    ("paper", "full"): {
        "alexnet": _FULL | {"epochs": 150},
        "vgg16": _FULL | {"epochs": 150},
        "efficientnetv2": _FULL | {"epochs": 50, "pretrained": True},
    },
    ("paper", "reduced"): {
        "alexnet": _REDUCED | {"epochs": 10, "width": 0.25, "train_size": 10_000},
        "vgg16": _REDUCED | {"epochs": 8, "width": 0.125, "train_size": 8000},
        "efficientnetv2": _REDUCED | {"epochs": 4, "pretrained": True, "train_size": 4500},
    },
    ("causes", "full"): {"small-cnn": _FULL | {"epochs": 150}},
    ("causes", "reduced"): {"small-cnn": {"trials": 4, "seeds": 5, "epochs": 4, "width": 0.5}},
}
# The good rates of these networks are roughly known, so the grids can be finer than by default.
SPACING = 2.0
# "Slightly better" is read as by at most one point of accuracy.
_SLIGHT = 0.01
# The paper's signs, whatever the defaults of `stochastic_two_step` are.
_algorithm2 = functools.partial(algorithm2, rho0=1.9, sigma0=1.0, sigma0_end=1.5, sigma1=0.1)


def contenders(study: str, model: str) -> dict[str, Contender]:
    """Returns the study's optimizers, with Algorithm 2 first."""
    rates = {name: m.study_rates for name, m in catalogue.MODELS.items() if m.study_rates}
    plain, adaptive = rates[choose("model", model, rates)]
    if study == "causes":
        return _causes(plain)
    entries = {"algorithm 2": Contender(_algorithm2, plain)}
    entries["momentum"] = Contender(halving(optimizers.heavy_ball), plain)
    entries["nesterov"] = Contender(halving(optimizers.nesterov), plain)
    # A large epsilon shortens the steps, so its grid lies higher.
    for label, eps, rate in ("1e-3", 1e-3, 2 * adaptive), ("1e-8", 1e-8, adaptive):
        for schedule in halving, tenth:
            adam = schedule(functools.partial(optax.adam, eps=eps))
            entries[f"adam {label} {schedule.__name__}"] = Contender(adam, rate)
    full = (SIZES["causes", "full"] | SIZES["paper", "full"])[model]["epochs"]

    def fitted(build: Factory) -> Factory:
        return lambda rate, run: build(rate, run._replace(paper_epochs=full))

    return {name: entry._replace(build=fitted(entry.build)) for name, entry in entries.items()}


def tenth(make: Callable[[optax.Schedule], optax.GradientTransformation]) -> Factory:
    """Puts an optimizer under the paper's other rate, a tenth for the last third of the run."""

    def build(rate: ArrayLike, run: RunLength) -> optax.GradientTransformation:
        cut = optax.piecewise_constant_schedule(1.0, {round(2 / 3 * run.total_steps): 0.1})
        return make(lambda count: rate * cut(count))

    return build


def _causes(rate: float) -> dict[str, Contender]:
    """Algorithm 2 with one part changed at a time, then the same without any ramp."""

    def printed(rate: ArrayLike, run: RunLength) -> optax.GradientTransformation:
        return _algorithm2(rate, run, rho0_end=2.0, rho0_steps=1000 * run.shrink)

    def constant(sigma1: float) -> Factory:
        return halving(functools.partial(optax_ts.two_step, rho0=1.9, sigma0=1.0, sigma1=sigma1))

    # Each grid is divided by the gain, sigma0 + sigma1, to cover the same lengths of step.
    return {
        "algorithm 2": Contender(_algorithm2, rate),
        "rho0 ramp in steps": Contender(printed, rate / 32),
        "no sigma0 ramp": Contender(functools.partial(_algorithm2, sigma0_end=1.0), rate * 1.25),
        "sigma1 = 0": Contender(functools.partial(_algorithm2, sigma1=0.0), rate * 1.1),
        "sigma1 = -0.5": Contender(functools.partial(_algorithm2, sigma1=-0.5), rate * 1.8),
        "no ramps, sigma1 = 0": Contender(constant(0.0), rate * 1.4),
        "no ramps, sigma1 = -0.5": Contender(constant(-0.5), rate * 2.8),
        "no ramps, sigma1 = -0.8": Contender(constant(-0.8), rate * 7),
    }


def verdicts(summary: dict[str, Any]) -> dict[str, Any]:
    """Judges the paper's three claims on one network: each holds, fails or is within noise."""
    rows = summary["optimizers"]
    adams = [name for name in rows if name.startswith("adam")]
    adam = max(adams, key=lambda name: rows[name]["tuned_validation_accuracy"] or 0)

    def lead(name: str, measure: str = "test_accuracy") -> dict[str, Any]:
        unknown = {"low": -float("inf"), "high": float("inf")}
        ours = rows[summary["reference"]]["by_seed"][measure]
        return measures.difference(rows[name]["by_seed"][measure], ours) or unknown

    def verdict(holds: bool, fails: bool) -> str:
        return "holds" if holds else "fails" if fails else "within noise"

    plain, tuned, bends = [lead("momentum"), lead("nesterov")], lead(adam), lead(adam, "roughness")
    return {
        "tuned Adam": adam,
        "beats momentum and Nesterov": verdict(
            all(gap["high"] < 0 for gap in plain), any(gap["low"] > 0 for gap in plain)
        ),
        "tuned Adam is only slightly better": verdict(
            tuned["low"] > 0 and tuned["high"] <= _SLIGHT,
            tuned["low"] > _SLIGHT or tuned["high"] < 0,
        ),
        "its loss is smoother than Adam's": verdict(bends["low"] > 0, bends["high"] < 0),
    }
