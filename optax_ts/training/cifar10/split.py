"""What every source of images returns."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Split(NamedTuple):
    """`images` of shape (N, height, width, channels), and their `labels`, counted from 0."""

    images: NDArray[np.uint8]
    labels: NDArray[np.int32]
