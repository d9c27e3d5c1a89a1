"""The report of `diagnose`, and its sentences."""

import dataclasses
import math
from collections.abc import Iterator, Sequence

import numpy as np

# The search approaches `ratio` from below, so one that is this near 1 may be past it.
_DOUBT = 0.02
_HOVERING = 1.15
_CONDITIONS = {
    "(10b)": "past it, the weights jump from side to side, further each time",
    "(10a)": "past it, the lag from sigma1 makes the weights swing slowly and ever wider",
    "(7c)": "the momentum or the weights never die down",
    "uphill": "a steady gradient is not followed downhill",
}


@dataclasses.dataclass(frozen=True, eq=False)
class Diagnosis:
    """What `diagnose` found. It prints as a few sentences.

    Attributes:
        ratio: The sharpest preconditioned step over its limit; 1 is the edge. It is infinite if no
            rate is stable, and NaN if the theory does not apply or something is not finite.
        edge_rate: The rate at which `ratio` would be 1, if the present rate is known.
        condition: What sets the limit: the paper's "(10a)", "(10b)" or "(7c)", or "uphill".
        layers: The leaves that hold most of the sharp direction, each with its share.
        clipping: The share of the present gradient that clipping lets through.
        unclipped_ratio: The ratio for gradients that are too small to be clipped. It is `ratio`
            too, unless the optimizer is an adaptive one, which makes up for steady clipping.
        obstacle: Why the theory does not apply, or "" if it does.
        sharpness: If it does not, the largest eigenvalue of the Hessian.
        overshoot: If it does not, the next step's length over that at which it would no longer
            lower the loss. It is None if the step does not point downhill.
        not_finite: The first place that holds NaN or infinity, with the names of those leaves.
        direction: The sharp direction, as a flat vector.
    """

    ratio: float = math.nan
    edge_rate: float | None = None
    condition: str | None = None
    layers: dict[str, float] = dataclasses.field(default_factory=dict)
    clipping: float = 1.0
    unclipped_ratio: float = math.nan
    obstacle: str = ""
    sharpness: float | None = None
    overshoot: float | None = None
    not_finite: tuple[str, tuple[str, ...]] | None = None
    direction: np.ndarray | None = dataclasses.field(default=None, repr=False)

    @property
    def stable(self) -> bool | None:
        """The verdict for the curvature at this point, or None if there can be none."""
        if self.not_finite or self.ratio >= 1:
            return False
        return True if 0 < self.unclipped_ratio < 1 - _DOUBT else None

    def __str__(self) -> str:
        return "\n".join(self._sentences())

    def _sentences(self) -> Iterator[str]:
        if self.not_finite:
            place, names = self.not_finite
            where = f", at {_listed(names)}" if any(names) else ""
            yield f"There is NaN or infinity in {place}{where}."
            if place in ("the weights", "the optimizer's state"):
                yield "The harm is done already, so diagnose an earlier step."
        elif math.isinf(self.ratio):
            yield f"No rate is low enough, because {_CONDITIONS[str(self.condition)]}."
            yield f"Check the optimizer's signs and coefficients for {_listed(list(self.layers))}."
        else:
            yield from self._without_theory() if self.obstacle else self._by_theory()
            shares = [f"{name} ({share:.0%})" for name, share in self.layers.items() if name]
            if shares and (self.obstacle or self.ratio > 0):
                yield f"The sharp direction lies in {_listed(shares)}."

    def _by_theory(self) -> Iterator[str]:
        if self.ratio <= 0:
            yield "The loss curves upwards in no direction here, so nothing limits the rate yet."
            return
        verdict = {True: "Stable here", None: "At the edge", False: "Past the edge"}[self.stable]
        if self.stable is None and self.ratio < 1 - _DOUBT:
            verdict = "Within the limit while gradients are clipped"
        yield f"{verdict}: the sharpest step is {self.ratio:.3g} times its limit."
        if 1 - _DOUBT <= self.ratio < _HOVERING:
            yield "A network trained on full batches often hovers here, and need not diverge."
        at = "" if self.edge_rate is None else f"a rate of {self.edge_rate:.3g}, which is "
        yield f"The edge is at {at}{1 / self.ratio:.3g} times the present rate."
        yield f"Condition {self.condition} sets it: {_CONDITIONS[str(self.condition)]}."
        if self.clipping < 1:
            yield (
                f"The optimizer is not linear here: this gradient has {self.clipping:.2g} of the "
                "effect of a small one, as when it is clipped or normalised. For small gradients "
                f"the ratio is {self.unclipped_ratio:.3g}."
            )

    def _without_theory(self) -> Iterator[str]:
        yield f"Linear theory gives no verdict on this optimizer, because {self.obstacle}."
        if self.sharpness is None:
            return
        yield f"The largest curvature is {self.sharpness:.3g}."
        if self.overshoot is None:
            yield "The next step does not lower this loss."
        elif self.overshoot > 0:
            yield (
                f"The next step would stop lowering this loss at {1 / self.overshoot:.3g} times "
                "the present rate. That says nothing of later steps."
            )


def _listed(names: Sequence[str]) -> str:
    *others, last = [*names[:5], f"{len(names) - 5} more"] if len(names) > 6 else names
    return f"{', '.join(others)} and {last}" if others else last or "the weights"
