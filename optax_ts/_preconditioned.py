"""The two recipes, which are whole optimizers that need only the length of the run."""

import numbers

import optax
from jax.typing import ArrayLike

from optax_ts._layout import Corrections
from optax_ts._recipe import recipe
from optax_ts._whitening import Whitening


def preconditioned_two_step(
    *,
    total_steps: ArrayLike | None,
    learning_rate: optax.ScalarOrSchedule | None = None,
    rho0: optax.ScalarOrSchedule | None = None,
    sigma0: optax.ScalarOrSchedule | None = None,
    sigma1: optax.ScalarOrSchedule | None = None,
    shrinkage: optax.ScalarOrSchedule = 8.0,
    layout: Corrections | None = None,
) -> optax.GradientTransformationExtraArgs:
    """A recipe that needs no tuning, and keeps as much state as Muon.

    Gradients pass through the two-step filter, whose coefficients follow their reflection
    coefficient. Each matrix is then orthogonalised as in Muon, which gives a direction d with a
    root mean square of 1. With the rate r,

        u[k+1] = (u[k] - r size(u[k]) d) exp(-shrinkage r**2 (1 + 2 slope))

    `size` is near the root mean square of the weights. `slope`, between -1 and 1, says whether the
    loss rises as the matrix grows. The decay fades out where successive gradients oppose each
    other. Other leaves take Adam's step. A weight whose gradient is 0 does not change, and `update`
    needs `params`.

    Args:
        total_steps: The number of times that `update` will be called: the epochs times the
            batches in an epoch. The rate warms up, falls to 0 at that update, and slowly rises
            again if the run goes on. None is a run without an end. To finish such a run, give its
            state to a recipe whose `total_steps` is the update to end on.
        learning_rate: The highest rate, which is about the share of its own size by which a square
            matrix moves in a step. A convolution moves twice as far, and all weights less far while
            they bounce. By default it is `1.1 / sqrt(total_steps + 100)`; trained matrices then
            take less, and a short run that starts from them has less momentum. A schedule
            multiplies the rise and fall.
        rho0: 1 + momentum. Passing any of the three coefficients fixes them all, and this one is
            then 1.9 by default.
        sigma0: Coefficient of the current gradient; if fixed, by default 1.
        sigma1: Coefficient of the previous gradient; if fixed, by default `-0.65 sigma0`.
        shrinkage: Weight decay, in units of the squared rate. Steps make a matrix grow by that
            square, so this offsets the growth alike at every rate.
        layout: Corrections to what `optax_ts.layout` takes each leaf to be.

    Returns:
        A gradient transformation whose state is a `RecipeState`.

    Raises:
        ValueError: A concrete argument cannot work, or `learning_rate / (1 - momentum)` is above
            2.2, where the weights run away.

    Examples:
        >>> import jax.numpy as jnp, optax_ts
        >>> optimizer = optax_ts.preconditioned_two_step(total_steps=None, learning_rate=0.01)
        >>> params = jnp.array([[0.0, 1.0], [1.0, 0.0]])
        >>> grads = jnp.array([[100.0, 0.0], [0.0, 0.001]])
        >>> updates, state = optimizer.update(grads, optimizer.init(params), params)
        >>> print(f"{updates[0, 0]:.3f} {updates[1, 1]:.3f}")
        -0.002 -0.002
    """
    return recipe(
        None,
        total_steps=total_steps,
        learning_rate=learning_rate,
        rho0=rho0,
        sigma0=sigma0,
        sigma1=sigma1,
        shrinkage=shrinkage,
        layout=layout,
    )


def whitened_two_step(
    *,
    total_steps: ArrayLike | None,
    learning_rate: optax.ScalarOrSchedule | None = None,
    rho0: optax.ScalarOrSchedule | None = None,
    sigma0: optax.ScalarOrSchedule | None = None,
    sigma1: optax.ScalarOrSchedule | None = None,
    shrinkage: optax.ScalarOrSchedule = 8.0,
    layout: Corrections | None = None,
    max_axis: int | None = None,
) -> optax.GradientTransformationExtraArgs:
    """The recipe that needs the fewest steps, for more state and more work in each.

    It is `preconditioned_two_step` with another direction. For a filtered gradient D, that is
    `A @ D @ B`, where A and B are fitted as the run goes, so as to make the rows and the columns
    of the gradients uncorrelated. A matrix of `m x n` keeps `m**2 + n**2` more numbers.
    Dense convolutions in two or three dimensions gain nothing from this, and are orthogonalised.

    Args:
        total_steps: The number of updates in the run, or None if it is not known. The rate warms
            up, and falls to 0 at that update. It, and the next six, are as for
            `preconditioned_two_step`.
        learning_rate: The highest rate; by default `1.1 / sqrt(total_steps + 100)`.
        rho0: 1 + momentum. Passing any of the three coefficients fixes them all.
        sigma0: Coefficient of the current gradient.
        sigma1: Coefficient of the previous gradient.
        shrinkage: Weight decay, in units of the squared rate.
        layout: Corrections to what `optax_ts.layout` takes each leaf to be.
        max_axis: The longest side of a matrix that gets a full factor; by default 1,024. A longer
            one gets a diagonal, and a matrix with two such sides is also orthogonalised.

    Returns:
        A gradient transformation whose state is a `RecipeState`.

    Raises:
        ValueError: As for `preconditioned_two_step`, or `max_axis` is not a positive integer.

    Examples:
        >>> import jax, jax.numpy as jnp, optax_ts
        >>> optimizer = optax_ts.whitened_two_step(total_steps=10_000)
        >>> table = jax.ShapeDtypeStruct((50_000, 256), jnp.float32)
        >>> (factors,) = jax.eval_shape(optimizer.init, {"embedding": table}).leaves
        >>> factors["inputs"].shape, factors["outputs"].shape
        ((1, 50000, 1), (1, 256, 256))
    """
    # None, because `inject_hyperparams` would trace a default that is a number.
    max_axis = 1024 if max_axis is None else max_axis
    if not isinstance(max_axis, numbers.Integral) or max_axis < 1:
        raise ValueError(
            f"max_axis={max_axis!r} is not a positive integer. Pass one, and under "
            "inject_hyperparams also static_args='max_axis'."
        )
    return recipe(
        Whitening(int(max_axis)),
        total_steps=total_steps,
        learning_rate=learning_rate,
        rho0=rho0,
        sigma0=sigma0,
        sigma1=sigma1,
        shrinkage=shrinkage,
        layout=layout,
    )
