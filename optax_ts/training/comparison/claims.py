"""A sentence on each of the paper's three claims, from Algorithm 2's lead over a rival."""

from typing import Any

# "Slightly better" is read as by at most one point of accuracy.
_SLIGHT = 0.01

Gap = dict[str, Any]


def _side(gap: Gap | None) -> int:
    return {"higher": 1, "lower": -1}.get(gap["verdict"], 0) if gap else 0


def _standing(gap: Gap | None, rival: str) -> str:
    if gap is None:
        return f"cannot be compared with {rival}"
    margin = 100 * (gap["high"] - gap["mean"])
    if not _side(gap):
        return (
            f"is level with {rival} within noise ({100 * gap['mean']:+.1f} ± {margin:.1f} points)"
        )
    side = "ahead of" if _side(gap) > 0 else "behind"
    return f"is {100 * abs(gap['mean']):.1f} ± {margin:.1f} points {side} {rival}"


def against_momentum(momentum: Gap | None, nesterov: Gap | None) -> str:
    worst = min(_side(momentum), _side(nesterov))
    outcome = {1: "holds", 0: "is not shown", -1: "fails"}[worst]
    return (
        f"Algorithm 2 {_standing(momentum, 'momentum')}, and {_standing(nesterov, 'Nesterov')}, "
        f"so the claim that it beats both {outcome}."
    )


def against_adam(gap: Gap | None) -> str:
    if _side(gap) > 0:
        outcome = "which is better than the paper claims"
    elif gap and gap["low"] >= -_SLIGHT:
        outcome = "so the claim that Adam is at most slightly better holds"
    elif gap and gap["high"] < -_SLIGHT:
        outcome = "so the claim that Adam is at most slightly better fails"
    else:
        outcome = "which leaves open whether Adam is better by more than a point"
    return f"Algorithm 2 {_standing(gap, 'tuned Adam')}, {outcome}."


def smoothness(gap: Gap | None) -> str:
    if gap is None:
        return "Too few runs finished, or they were too short, to compare their smoothness."
    return {
        -1: "Algorithm 2's loss is smoother than tuned Adam's, as the paper claims.",
        0: "Algorithm 2's loss is neither smoother nor rougher than tuned Adam's beyond noise.",
        1: "Algorithm 2's loss is rougher than tuned Adam's, against the paper's claim.",
    }[_side(gap)]
