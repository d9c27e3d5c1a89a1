"""What every source of CIFAR-10 returns."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Split(NamedTuple):
    """RGB `images` of shape (N, 32, 32, 3) and `labels` from 0 to 9 of shape (N,)."""

    images: NDArray[np.uint8]
    labels: NDArray[np.int32]
