"""Random changes to training images, and the views of a test image that go with them."""

from typing import Any

import jax
import jax.numpy as jnp

from optax_ts.training.errors import UserError

# Two pixels of 32, for runs too short to learn from larger shifts.
_SMALL_SHIFT = 16


def augmented(key: jax.Array, batch: Any, turns: jax.Array | None) -> Any:
    """Changes the first array of a batch, by `flip_in_turn` if there are `turns`."""
    (images, *rest), structure = jax.tree.flatten(batch)
    if images.ndim != 4:
        raise UserError("`augment` needs images of shape (N, height, width, channels).")
    images = flip_and_crop(key, images) if turns is None else flip_in_turn(key, images, turns)
    return jax.tree.unflatten(structure, [images, *rest])


def flip_and_crop(key: jax.Array, images: jax.Array) -> jax.Array:
    """Mirrors half of the images, and shifts each by up to an eighth of its height both ways."""
    flip_key, crop_key = jax.random.split(key)
    images = _mirrored(images, jax.random.bernoulli(flip_key, shape=(len(images),)))
    return _shifted(crop_key, images, images.shape[1] // 8, "constant")


def flip_in_turn(key: jax.Array, images: jax.Array, turns: jax.Array) -> jax.Array:
    """Mirrors the images whose turn is odd, and shifts each by up to a sixteenth of its height.

    `turns` has a number for each image, which grows by one in every epoch. Two epochs then show
    both forms of every image, where chance would miss a quarter of them.
    """
    images = _mirrored(images, turns % 2 == 1)
    return _shifted(key, images, images.shape[1] // _SMALL_SHIFT, "reflect")


def views(images: jax.Array) -> jax.Array:
    """Returns six views on a new first axis: three places along the diagonal, and mirrored."""
    padded = _padded(images, 1, "reflect")
    shifts = jnp.stack([images, padded[:, :-2, :-2], padded[:, 2:, 2:]])
    return jnp.concatenate([shifts, shifts[:, :, :, ::-1]])


def _mirrored(images: jax.Array, which: jax.Array) -> jax.Array:
    return jnp.where(which[:, None, None, None], images[:, :, ::-1], images)


def _padded(images: jax.Array, reach: int, mode: str) -> jax.Array:
    return jnp.pad(images, ((0, 0), (reach, reach), (reach, reach), (0, 0)), mode)


def _shifted(key: jax.Array, images: jax.Array, reach: int, mode: str) -> jax.Array:
    def crop(image: jax.Array, corner: jax.Array) -> jax.Array:
        return jax.lax.dynamic_slice(image, (corner[0], corner[1], 0), images.shape[1:])

    corners = jax.random.randint(key, (len(images), 2), 0, 2 * reach + 1)
    return jax.vmap(crop)(_padded(images, reach, mode), corners)
