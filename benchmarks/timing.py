"""Clocks for work that a device does after the call that asks for it has returned."""

import math
import time
from collections.abc import Callable


def elapsed(action: Callable[[int], object], steps: int) -> float:
    """Returns the seconds that `action(steps)` takes."""
    start = time.perf_counter()
    action(steps)
    return time.perf_counter() - start


def steps_for(action: Callable[[int], object], seconds: float) -> int:
    """Returns how many steps last about `seconds`. `action` must wait for its steps."""
    steps = 1
    while True:
        # The faster of two, because a first call may still be warming up.
        took = min(elapsed(action, steps), elapsed(action, steps))
        if took >= seconds / 4:
            return math.ceil(steps * seconds / took)
        steps *= 4
