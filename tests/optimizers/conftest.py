import pytest

from optax_ts import _compact, _in_place, _two_step


@pytest.fixture(autouse=True)
def _strict(strict):
    """Every test of the optimizers runs under strict dtype and rank promotion."""


@pytest.fixture(params=["cpu", "accelerator"])
def with_and_without_cpu_hints(request, monkeypatch):
    """Also runs a test through the code that a GPU takes."""
    if request.param == "cpu":
        yield
        return
    monkeypatch.setattr(_in_place, "on_cpu", lambda: False)
    jitted = _two_step._advance, _compact.step
    for step in jitted:
        step.clear_cache()
    yield
    for step in jitted:
        step.clear_cache()
