"""The two studies of the paper's method: who takes part, at what size, and the verdicts."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import optax
from jax.typing import ArrayLike

import optax_ts
from optax_ts.training import catalogue, optimizers
from optax_ts.training.checks import choose
from optax_ts.training.comparison import claims, measures
from optax_ts.training.optimizers import Contender, Factory, RunLength, algorithm2, halving

# The options of each network's comparison.
_FULL: dict[str, Any] = {"trials": 5, "seeds": 5}
_REDUCED: dict[str, Any] = _FULL | {"validation_size": 2000}
SIZES: dict[tuple[str, str], dict[str, dict[str, Any]]] = {
    ("paper", "full"): {
        "alexnet": _FULL | {"epochs": 150},
        "vgg16": _FULL | {"epochs": 150},
        "efficientnetv2": _FULL | {"epochs": 50, "pretrained": True},
    },
    ("paper", "reduced"): {
        "alexnet": _REDUCED | {"epochs": 150, "width": 0.25, "train_size": 12_000},
        "vgg16": _REDUCED | {"epochs": 150, "width": 0.25, "train_size": 10_000},
        "efficientnetv2": _REDUCED | {"epochs": 50, "pretrained": True, "train_size": 6000},
    },
    ("causes", "full"): {"small-cnn": _FULL | {"epochs": 150}},
    ("causes", "reduced"): {"small-cnn": {"trials": 4, "seeds": 5, "epochs": 4, "width": 0.5}},
}
# The good rates of these networks are roughly known, so the grids can be finer than by default.
SPACING = 2.0
# The centres of those grids, for heavy ball and for Adam with the paper's epsilon.
_CENTRES = {
    "alexnet": catalogue.Rates(0.014, 1e-3),
    "vgg16": catalogue.Rates(0.04, 2e-3),
    "efficientnetv2": catalogue.Rates(0.03, 2e-3),
    "small-cnn": catalogue.Rates(0.15, 2e-2),
}
# The paper's signs, whatever the defaults of `stochastic_two_step` are.
_algorithm2 = functools.partial(algorithm2, rho0=1.9, sigma0=1.0, sigma0_end=1.5, sigma1=0.1)


def contenders(study: str, model: str) -> dict[str, Contender]:
    """Returns every optimizer that the study knows, with Algorithm 2 first."""
    plain, adaptive = _CENTRES[choose("model", model, _CENTRES)]
    if study == "causes":
        return _causes(plain)
    entries = {
        "algorithm 2": Contender(_algorithm2, plain),
        "momentum": Contender(halving(optimizers.heavy_ball), plain),
        "nesterov": Contender(halving(optimizers.nesterov), plain),
        "recipe": Contender(optimizers.preconditioned, None),
    }
    # A large epsilon shortens the steps, so its grid lies higher.
    for label, eps, rate in ("1e-3", 1e-3, adaptive), ("1e-8", 1e-8, adaptive / 2):
        for schedule in halving, tenth:
            adam = schedule(functools.partial(optax.adam, eps=eps))
            entries[f"adam {label} {schedule.__name__}"] = Contender(adam, rate)
    full = (SIZES["causes", "full"] | SIZES["paper", "full"])[model]["epochs"]

    def fitted(build: Factory) -> Factory:
        return lambda rate, run: build(rate, run._replace(paper_epochs=full))

    return {name: entry._replace(build=fitted(entry.build)) for name, entry in entries.items()}


def entrants(
    study: str, model: str, begun: Mapping[str, Any] | None = None
) -> dict[str, Contender]:
    """Returns those that take part. A comparison that has `begun` keeps its own and their grids."""
    known = contenders(study, model)
    if begun and known.keys() >= begun.keys():
        return {name: known[name]._replace(learning_rate=rate) for name, rate in begun.items()}
    # The paper's tuned Adam. It found the other schedule better on AlexNet alone.
    adam = "adam 1e-3 tenth" if model == "alexnet" else "adam 1e-3 halving"
    names = ("algorithm 2", "momentum", "nesterov", adam, "recipe") if study == "paper" else known
    return {name: known[name] for name in names}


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


def verdicts(summary: dict[str, Any]) -> dict[str, str]:
    """Judges each of the paper's claims on one network, in a sentence that gives the direction."""
    rows = summary["optimizers"]
    adams = [name for name in rows if name.startswith("adam")]
    adam = max(adams, key=lambda name: rows[name]["tuned_validation_accuracy"] or 0)

    def lead(rival: str, measure: str = "test_accuracy") -> claims.Gap | None:
        ours = rows[summary["reference"]]["by_seed"][measure]
        return measures.difference(ours, rows[rival]["by_seed"][measure])

    return {
        "beats momentum and Nesterov": claims.against_momentum(lead("momentum"), lead("nesterov")),
        "tuned Adam is only slightly better": claims.against_adam(lead(adam)),
        "its loss is smoother than Adam's": claims.smoothness(lead(adam, "roughness")),
    }
