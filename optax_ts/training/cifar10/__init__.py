"""CIFAR-10 (Krizhevsky, Nair and Hinton), from disk or from Hugging Face."""

from pathlib import Path

from optax_ts.training.cifar10 import local
from optax_ts.training.cifar10.split import Split

__all__ = ["Split", "load"]


def load(data_dir: Path | None) -> tuple[Split, Split]:
    """Return the 50,000 training and 10,000 test images with their labels.

    Args:
        data_dir: The official binary or Python folder, its parent, or either archive.
            `None` downloads from Hugging Face once, and then reads the cache.

    Raises:
        UserError: The data is missing, damaged or out of reach.
    """
    if data_dir is not None:
        return local.load(data_dir)
    from optax_ts.training.cifar10 import hub  # Slow to import, and a local copy does without it.

    return hub.load()
