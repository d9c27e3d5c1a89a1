import pytest


@pytest.fixture(autouse=True)
def _strict(strict):
    """Every test of the optimizers runs under strict dtype and rank promotion."""
