"""A convolution that XLA compiles well for training, for `nnx.Conv(conv_general_dilated=...)`.

XLA's CPU convolutions are slow on small maps, in their gradients and inside `lax.scan`; its matrix
products are not. So a convolution is rewritten here as matrix products and data movement. Every
step is linear in the input and in the kernel, so JAX derives gradients of any order, and the batch
stays the outermost axis of every reshape that merges it, so a sharded batch stays sharded.

A GPU keeps cuDNN for every convolution but the small ones that `_suits_cudnn` names.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.layout import Layout, with_layout_constraint
from jax.typing import DTypeLike

_Strides = tuple[int, ...]
_Padding = tuple[tuple[int, int], ...]

_NHWC_HWIO = lax.ConvDimensionNumbers((0, 3, 1, 2), (3, 2, 0, 1), (0, 3, 1, 2))

# With fewer input features, Winograd's transforms cost more than the products that they save.
_WINOGRAD_MIN_FEATURES = 8
# The work of `_depthwise` grows as the square of this.
_DEPTHWISE_MAX_PIXELS = 64
_DEPTHWISE_MAX_PIXELS_ON_GPU = 16
_DENSE_MAX_PIXELS_ON_GPU = 4


def conv_general_dilated(
    lhs: jax.Array,
    rhs: jax.Array,
    window_strides: Sequence[int],
    padding: str | Sequence[tuple[int, int]],
    lhs_dilation: Sequence[int] | None = None,
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: lax.ConvGeneralDilatedDimensionNumbers = None,
    feature_group_count: int = 1,
    batch_group_count: int = 1,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: jax.NamedSharding | jax.P | None = None,
) -> jax.Array:
    """`lax.conv_general_dilated`, with a fast path where the default backend is a CPU or a GPU.

    The fast path takes undilated 2-D convolutions of floats, NHWC by HWIO: dense ones, and
    depthwise ones on maps of up to 64 pixels. A GPU takes it only for 1 x 1 kernels, for maps
    of up to 4 pixels, and for depthwise convolutions on up to 16. Everything else goes to `lax`.
    """
    backend = jax.default_backend()
    if (
        backend in ("cpu", "gpu")
        and lax.conv_dimension_numbers(lhs.shape, rhs.shape, dimension_numbers) == _NHWC_HWIO
        and all(n == 1 for n in (*(lhs_dilation or ()), *(rhs_dilation or ()), batch_group_count))
        and all(option is None for option in (precision, preferred_element_type, out_sharding))
    ):
        pairs = (
            lax.padtype_to_pads(lhs.shape[1:3], rhs.shape[:2], window_strides, padding)
            if isinstance(padding, str)
            else padding
        )
        pads = tuple((int(low), int(high)) for low, high in pairs)
        if backend == "gpu" and _suits_cudnn(lhs, rhs, feature_group_count):
            rhs = _row_major(rhs)
        elif _has_fast_path(lhs, rhs, pads, feature_group_count):
            return _convolve(lhs, rhs, tuple(window_strides), pads, winograd=backend == "cpu")
    return lax.conv_general_dilated(
        lhs,
        rhs,
        window_strides,
        padding,
        lhs_dilation,
        rhs_dilation,
        dimension_numbers,
        feature_group_count,
        batch_group_count,
        precision,
        preferred_element_type,
        out_sharding,
    )


def _suits_cudnn(x: jax.Array, kernel: jax.Array, groups: int) -> bool:
    """False for a 1 x 1 kernel and for a tiny map.

    XLA does not recognise the gradients of these. It hands them to cuDNN as forward convolutions
    with the batch for their features, between transposes and copies that a product does not need.
    """
    pixels = x.shape[1] * x.shape[2]
    if groups == 1:
        return kernel.shape[:2] != (1, 1) and pixels > _DENSE_MAX_PIXELS_ON_GPU
    return pixels > _DEPTHWISE_MAX_PIXELS_ON_GPU


@jax.jit
def _row_major(kernel: jax.Array) -> jax.Array:
    """`kernel` itself, with it and its gradient held in the layout in which weights are stored.

    cuDNN wants another layout. Left alone, XLA carries that one into the optimizer's update, which
    then cannot work in place, and copies the weights and each of their buffers at every step.
    The barrier keeps the transpose of the gradient from being fused into that update.
    """
    kernel = lax.optimization_barrier(kernel)
    return with_layout_constraint(kernel, Layout(major_to_minor=tuple(range(kernel.ndim))))


def _has_fast_path(x: jax.Array, kernel: jax.Array, padding: _Padding, groups: int) -> bool:
    _, height, width, features = x.shape
    depthwise = groups == features == kernel.shape[3] and height * width <= _DEPTHWISE_MAX_PIXELS
    return (
        (groups == 1 or depthwise)
        and kernel.shape[2] * groups == features
        and x.dtype == kernel.dtype
        and jnp.issubdtype(x.dtype, jnp.floating)
        and all(
            0 <= low < length and 0 <= high < length <= low + size + high
            for size, length, (low, high) in zip(
                x.shape[1:3], kernel.shape[:2], padding, strict=True
            )
        )
        and x.size > 0
    )


# Layers of one shape share one trace, and one derivative of it.
@functools.partial(jax.jit, static_argnames=("strides", "padding", "winograd"))
def _convolve(
    x: jax.Array, kernel: jax.Array, strides: _Strides, padding: _Padding, *, winograd: bool
) -> jax.Array:
    _, height, width, features = x.shape
    if kernel.shape[2] != features:
        return _depthwise(x, kernel, strides, padding)
    if (
        winograd
        and (kernel.shape[:2], strides, padding) == ((3, 3), (1, 1), ((1, 1), (1, 1)))
        and (height == width == 2 or height % 4 == width % 4 == 0)
        and features >= _WINOGRAD_MIN_FEATURES
    ):
        return _winograd(x, kernel)
    return _patch_product(x, kernel, strides, padding)


def _depthwise(x: jax.Array, kernel: jax.Array, strides: _Strides, padding: _Padding) -> jax.Array:
    """Each output pixel as a weighted sum of all input pixels, which suits only tiny maps."""
    meetings = []  # Per axis: whether output o meets input i under tap t.
    for axis, stride, (low, high) in zip((0, 1), strides, padding, strict=True):
        size, length = x.shape[1 + axis], kernel.shape[axis]
        o, i, t = np.ogrid[-low : size + high - length + 1 : stride, :size, :length]
        meetings.append(o + t == i)
    rows, columns = meetings
    weights = jnp.asarray(np.kron(rows, columns), x.dtype) @ kernel.reshape(-1, x.shape[3])
    y = jnp.sum(lax.collapse(x, 1, 3)[:, None] * weights[None], axis=2)
    return y.reshape(len(x), len(rows), len(columns), x.shape[3])


def _patch_product(
    x: jax.Array, kernel: jax.Array, strides: _Strides, padding: _Padding
) -> jax.Array:
    """Patches times the kernel, less the taps at its edges that only ever see padding."""
    windows = []
    for axis, stride, (low, high) in zip((0, 1), strides, padding, strict=True):
        size, length = x.shape[1 + axis], kernel.shape[axis]
        span = (low + size + high - length) // stride * stride + 1
        first, last = max(0, low + 1 - span), min(length, low + size)
        windows.append([slice(start, start + span, stride) for start in range(first, last)])
        kernel = lax.slice_in_dim(kernel, first, last, axis=axis)
    x = jnp.pad(x, ((0, 0), *padding, (0, 0)))
    patches = jnp.concatenate([x[:, i, j] for i in windows[0] for j in windows[1]], axis=3)
    y = lax.collapse(patches, 0, 3) @ lax.collapse(kernel, 0, 3)
    return y.reshape(*patches.shape[:3], kernel.shape[3])


class _Algorithm(NamedTuple):
    """A 3-tap filter in few multiplications: `y = outputs @ ((inputs @ x) * (kernel @ w))`."""

    inputs: np.ndarray
    kernel: np.ndarray
    outputs: np.ndarray


def _toom_cook(points: Sequence[float]) -> _Algorithm:
    """Winograd's F(4, 3), from polynomial interpolation at five points and at infinity."""

    def evaluate(terms: int) -> np.ndarray:
        return np.vstack([np.vander(points, terms, increasing=True), np.eye(terms)[-1]])

    return _Algorithm(np.linalg.inv(evaluate(6)).T, evaluate(3), evaluate(4).T)


# Four outputs from six inputs in 6 products, not 12. These points round less than 0, ±1, ±2.
_FOUR_OF_MANY = _toom_cook([0, 2 / 3, -2 / 3, 3 / 2, -3 / 2])
# A whole row of four: its first and last inputs are padding.
_ROW_OF_FOUR = _FOUR_OF_MANY._replace(inputs=_FOUR_OF_MANY.inputs[:, 1:-1])
# A whole row of two in 3 products, not 6, by Karatsuba's identity.
_ROW_OF_TWO = _Algorithm(
    inputs=np.array([[0, 1], [1, 1], [1, 0]]),
    kernel=np.array([[0, -1, 1], [0, 1, 0], [1, -1, 0]]),
    outputs=np.array([[1, 1, 0], [0, 1, 1]]),
)


def _winograd(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """A 3 x 3 convolution with SAME padding, by Winograd's method along both axes."""
    batch, height, width, _ = x.shape
    dtype = x.dtype
    # The transforms amplify rounding too much for 16 bits.
    if dtype.itemsize < 4:
        x, kernel = x.astype(jnp.float32), kernel.astype(jnp.float32)

    if height == width <= 4:
        algorithm = _ROW_OF_TWO if height == 2 else _ROW_OF_FOUR
        pixels, order = lax.collapse(x.transpose(1, 2, 0, 3), 0, 2), np.arange(height * width)
    else:
        algorithm = _FOUR_OF_MANY
        pixels, order = _overlapping_tiles(x)
    to_inputs, to_kernel, to_outputs = (np.kron(matrix, matrix) for matrix in algorithm)

    pixels = lax.collapse(_in_memory(pixels, batch_axis=1), 1, -1)
    y = _transform(to_inputs[:, order], pixels) @ _transform(to_kernel, lax.collapse(kernel, 0, 2))
    side, out = len(algorithm.outputs), kernel.shape[3]
    y = _transform(to_outputs, y).reshape(side, side, batch, height // side, width // side, out)
    y = _in_memory(y, batch_axis=2).transpose(2, 3, 0, 4, 1, 5)
    return y.reshape(batch, height, width, out).astype(dtype)


def _transform(matrix: np.ndarray, x: jax.Array) -> jax.Array:
    """`matrix` applied to the first axis of `x`."""
    y = jnp.asarray(matrix, x.dtype) @ lax.collapse(x, 1)
    return y.reshape(len(matrix), *x.shape[1:])


def _overlapping_tiles(x: jax.Array) -> tuple[jax.Array, np.ndarray]:
    """The 6 x 6 tiles at stride 4 with their 36 pixels first, and where in a tile each lies.

    A tile is a 4 x 4 block and the near edges of three more. Cutting those four pieces, rather
    than 36 strided slices, makes the gradient one pass over memory.
    """
    batch, height, width, features = x.shape
    x = jnp.pad(x, ((0, 0), (1, 3), (1, 3), (0, 0)))
    blocks = x.reshape(batch, height // 4 + 1, 4, width // 4 + 1, 4, features)
    blocks = blocks.transpose(2, 4, 0, 1, 3, 5)
    pieces = (
        blocks[:, :, :, :-1, :-1],
        blocks[:2, :, :, 1:, :-1],
        blocks[:, :2, :, :-1, 1:],
        blocks[:2, :2, :, 1:, 1:],
    )
    place = np.arange(36).reshape(6, 6)
    order = np.concatenate([place[:4, :4], place[4:, :4], place[:4, 4:], place[4:, 4:]], axis=None)
    return jnp.concatenate([lax.collapse(piece, 0, 2) for piece in pieces]), order


def _in_memory(x: jax.Array, *, batch_axis: int) -> jax.Array:
    """`x` itself, stored rather than fused with what reads it, and its gradient likewise.

    XLA does not vectorise a fused loop that both transposes and merges the feature axis. It fuses
    through `lax.optimization_barrier`, but not through a scatter, and this one works in place.
    """
    # One index would become a slice update, and that a copy of `x`.
    index: list[np.ndarray | slice | int] = [np.arange(2), *[0] * (x.ndim - 1)]
    index[batch_axis] = slice(None)
    return x.at[tuple(index)].multiply(1, unique_indices=True, mode="promise_in_bounds")
