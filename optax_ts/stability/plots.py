"""Pictures of the method's stability. They need matplotlib, which is imported on use."""

from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax.typing import ArrayLike

from optax_ts.stability.inputs import checked_coefficients, checked_curvature, checked_rate
from optax_ts.stability.lattice import step_up
from optax_ts.stability.limits import convergence_rate, is_stable
from optax_ts.stability.polynomial import Polynomial
from optax_ts.stability.schedule import ScheduleReport

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_FILL, _EDGE = "#dcebf7", "#1f5f99"
_PATH_POINTS = 2000


def plot_triangle(report: ScheduleReport | None = None, *, ax: "Axes | None" = None) -> "Axes":
    """Draw the coefficients for which `z**2 + c1 z + c2` is stable, and a run's path over them.

    Args:
        report: The result of `check_schedule` for one run. An inset magnifies its path.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Examples:
        >>> from optax_ts.stability import check_schedule
        >>> report = check_schedule(lambda step: step / 100, 5.0, total_steps=100)
        >>> plot_triangle(report).get_title()
        'Stability triangle'
    """
    condition = None if report is None else report.condition
    ax = _axes(ax)
    ax.set(title="Stability triangle", xlim=(-2.4, 2.4), ylim=(-2.6, 1.4))
    ax.set(xlabel=r"$c_1 = h\sigma_0 - \rho_0$", ylabel=r"$c_2 = h\sigma_1 - \rho_1$")
    triangle = step_up([[-1, 1], [1, 1], [0, -1]])[:, 1:].T
    ax.fill(*triangle, facecolor=_FILL, edgecolor=_EDGE, label="stable")
    if report is None:
        ax.set_ylim(bottom=-1.4)
        return ax

    total, failure = report.steps.stable.size, int(report.first_step)
    # Ramps are short beside a run, so half of the points drawn crowd toward its start.
    spread = [space(1, total, _PATH_POINTS) for space in (np.linspace, np.geomspace)]
    steps = np.unique(np.concatenate(spread).round().astype(int)) - 1
    reflections = np.stack([report.steps.gamma1.value, report.steps.gamma2.value], axis=-1)
    # Gamma1 is infinite where Gamma2 is exactly -1. Such a point is drawn at c1 = 0.
    path = np.asarray(step_up(np.nan_to_num(reflections)))[:, 1:].T
    c1, c2 = path[:, steps]
    zoom = ax.inset_axes((0.56, 0.07, 0.42, 0.3))
    zoom.tick_params(labelsize="x-small")
    zoom.locator_params(nbins=3)
    for axes in (zoom, ax):
        axes.plot(c1, c2, color="0.4", linewidth=0.6)
        dots = axes.scatter(c1, c2, c=steps, s=9, norm="symlog", zorder=3)
        if condition:
            label = f"{condition} fails\nat step {failure}"
            axes.plot(*path[:, failure], "X", color="crimson", markersize=8, zorder=4, label=label)
    zoom.margins(0.15)
    zoom.set(xlim=zoom.get_xlim(), ylim=zoom.get_ylim())
    zoom.fill(*triangle, facecolor=_FILL, edgecolor=_EDGE, zorder=0)
    ax.figure.colorbar(dots, ax=ax, label="step")
    ax.legend(loc="lower left", fontsize="small")
    return ax


def plot_poles(
    learning_rate: ArrayLike,
    curvature: ArrayLike,
    *,
    rho0: ArrayLike = 1.9,
    rho1: ArrayLike | None = None,
    sigma0: ArrayLike = 1.0,
    sigma1: ArrayLike | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """Draw the two roots that the error follows, against the unit circle.

    They are blue if `is_stable` says yes, and red if not.

    Args:
        learning_rate: The learning rate, 0 or more.
        curvature: An eigenvalue of the Hessian, 0 or more.
        rho0: The coefficient of `u[k]`, which is 1 + momentum.
        rho1: The coefficient of `u[k-1]`; by default `1 - rho0`.
        sigma0: The coefficient of `g[k]`.
        sigma1: The coefficient of `g[k-1]`; by default `-sigma0 / 2`.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Examples:
        >>> plot_poles(0.1, 1.0, sigma1=0.0).get_title()
        'Poles, up to modulus 0.949'
    """
    h = float(checked_rate(learning_rate)) * float(checked_curvature(curvature))
    polynomial = _single_polynomial(rho0, rho1, sigma0, sigma1)._replace(curvature=h)
    poles = np.roots([1, *polynomial.coefficients()])
    ax = _axes(ax)
    circle = np.exp(2j * np.pi * np.linspace(0, 1, 200))
    ax.fill(circle.real, circle.imag, facecolor=_FILL, edgecolor=_EDGE)
    stable = is_stable(learning_rate, curvature, rho0=rho0, rho1=rho1, sigma0=sigma0, sigma1=sigma1)
    ax.scatter(poles.real, poles.imag, color=_EDGE if stable else "crimson", marker="x")
    ax.set(
        title=f"Poles, up to modulus {np.abs(poles).max():.3f}", xlabel="Re $z$", ylabel="Im $z$"
    )
    ax.set_aspect("equal", adjustable="datalim")
    return ax


def plot_region(
    *,
    rho0: ArrayLike = 1.9,
    rho1: ArrayLike | None = None,
    sigma0: ArrayLike = 1.0,
    sigma1: ArrayLike | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """Draw the region of absolute stability, in the complex plane of `learning_rate * curvature`.

    A Hessian's eigenvalues are on the real axis; those of a game's Jacobian need not be. Texts on
    differential equations draw the same region mirrored, left to right.

    Args:
        rho0: The coefficient of `u[k]`, which is 1 + momentum.
        rho1: The coefficient of `u[k-1]`; by default `1 - rho0`.
        sigma0: The coefficient of `g[k]`.
        sigma1: The coefficient of `g[k-1]`; by default `-sigma0 / 2`.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Examples:
        >>> plot_region(sigma1=0.1).get_title()
        'Region of absolute stability'
    """
    polynomial = _single_polynomial(rho0, rho1, sigma0, sigma1)
    ax = _axes(ax)
    x, y = _region_window(polynomial)
    linear, constant = polynomial._replace(curvature=x + 1j * y[:, None]).coefficients()
    root = np.sqrt(linear**2 - 4 * constant)
    radius = np.maximum(np.abs(linear + root), np.abs(linear - root)) / 2
    ax.contourf(x, y, radius, levels=[-1, 1], colors=[_FILL])
    if radius.min() < 1 < radius.max():
        ax.contour(x, y, radius, levels=[1], colors=[_EDGE])
    ax.axhline(0, color="0.5", linewidth=0.6)
    ax.axvline(0, color="0.5", linewidth=0.6)
    ax.set(title="Region of absolute stability", ylabel="Im $h$")
    ax.set_xlabel(r"Re $h$, where $h$ = learning rate $\times$ curvature")
    return ax


def plot_convergence_rate(
    learning_rate: ArrayLike,
    curvatures: ArrayLike,
    *,
    rho0: ArrayLike = 1.9,
    rho1: ArrayLike | None = None,
    sigma0: ArrayLike = 1.0,
    sigma1: ArrayLike | None = None,
    label: str | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """Draw the convergence rate against curvature, on a logarithmic axis of curvature.

    Args:
        learning_rate: The learning rate, 0 or more.
        curvatures: The curvatures to draw, as a vector.
        rho0: The coefficient of `u[k]`, which is 1 + momentum.
        rho1: The coefficient of `u[k-1]`; by default `1 - rho0`.
        sigma0: The coefficient of `g[k]`.
        sigma1: The coefficient of `g[k-1]`; by default `-sigma0 / 2`.
        label: The name of the curve in the legend.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Examples:
        >>> plot_convergence_rate(0.1, np.logspace(-3, 2, 500)).get_xlabel()
        'curvature'
    """
    if np.ndim(curvatures) != 1:
        raise ValueError(
            f"curvatures has shape {np.shape(curvatures)}. "
            "Pass a vector, such as numpy.logspace(-3, 2, 500)."
        )
    rates = convergence_rate(
        learning_rate, curvatures, rho0=rho0, rho1=rho1, sigma0=sigma0, sigma1=sigma1
    )
    ax = _curve(ax, curvatures, rates, label)
    ax.axhline(1, color="0.3", linestyle="--", linewidth=0.8)
    ax.set(title="Convergence rate (unstable above 1)", xscale="log", ylim=(0, 1.2))
    ax.set(xlabel="curvature", ylabel="error factor per step")
    return ax


def plot_frequency_response(
    *,
    rho0: ArrayLike = 1.9,
    rho1: ArrayLike | None = None,
    sigma0: ArrayLike = 1.0,
    sigma1: ArrayLike | None = None,
    label: str | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """Draw the gain of the filter that turns gradients into steps, at a learning rate of 1.

    For a consistent method the filter is `(sigma0 + sigma1 / z) / (1 - (rho0 - 1) / z)`.

    Args:
        rho0: The coefficient of `u[k]`, which is 1 + momentum.
        rho1: The coefficient of `u[k-1]`; by default `1 - rho0`.
        sigma0: The coefficient of `g[k]`.
        sigma1: The coefficient of `g[k-1]`; by default `-sigma0 / 2`.
        label: The name of the curve in the legend.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Examples:
        >>> round(float(plot_frequency_response().lines[0].get_ydata()[0]), 2)
        5.0
    """
    polynomial = _single_polynomial(rho0, rho1, sigma0, sigma1)
    frequency = np.geomspace(1e-4, 0.5, 500)
    z = np.exp(2j * np.pi * frequency)
    rho, sigma = _rho_and_sigma(polynomial, z)
    gain = np.abs((z - 1) * sigma / rho)
    # A zero at z = -1 would otherwise stretch the axis down to rounding error.
    ax = _curve(ax, frequency, np.maximum(gain, 1e-6 * np.median(gain)), label)
    ax.set(title="Frequency response", xscale="log", yscale="log" if gain.any() else "linear")
    ax.set(xlabel="frequency (cycles per step)", ylabel="|step| / |gradient|")
    return ax


def _axes(ax: "Axes | None") -> "Axes":
    if ax is not None:
        return ax
    try:
        import matplotlib.pyplot as plt
    except ImportError as error:
        raise ImportError(
            "Plots need matplotlib, the [plot] extra: pip install matplotlib"
        ) from error
    return plt.subplots(layout="constrained")[1]


def _curve(ax: "Axes | None", x: ArrayLike, y: ArrayLike, label: str | None) -> "Axes":
    ax = _axes(ax)
    ax.plot(np.asarray(x), np.asarray(y), label=label)
    ax.grid(True, alpha=0.3)
    if label is not None:
        ax.legend(fontsize="small")
    return ax


def _single_polynomial(*coefficients: Any) -> Any:
    """Return the polynomial at `h = 1` with Python floats as fields, for use with NumPy."""
    polynomial = Polynomial.of(1.0, 1.0, *checked_coefficients(*coefficients))
    if shape := polynomial.rho0.shape:
        raise ValueError(f"The coefficients have shape {shape}. Draw one method at a time.")
    return jax.tree.map(float, polynomial)


def _rho_and_sigma(polynomial: Any, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Evaluate the two parts of `P(z) = rho(z) + h sigma(z)`."""
    rho = (z - 1) * (z + 1 - polynomial.rho0) + polynomial.leak
    return rho, polynomial.sigma0 * z + polynomial.sigma1


def _region_window(polynomial: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return the real and imaginary axes of a grid around the region, or 0 if it has no edge."""
    # On the edge one root is on the unit circle, and the other, of modulus |P(0)|, is not outside.
    rho, sigma = _rho_and_sigma(polynomial, np.exp(1j * np.linspace(0, np.pi, 20_001)))
    h = -rho[sigma != 0] / sigma[sigma != 0]
    edge = h[np.abs(polynomial._replace(curvature=h).coefficients()[1]) <= 1 + 1e-9]
    if edge.size < 2:
        edge = np.array([-1, 1 + 1j])
    width = np.ptp(edge.real) or 1.0
    height = 1.2 * max(np.abs(edge.imag).max(), 1e-3 * width)
    left, right = edge.real.min() - 0.1 * width, edge.real.max() + 0.1 * width
    return np.linspace(left, right, 501), np.linspace(-height, height, 501)
