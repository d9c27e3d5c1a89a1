"""Data, models and the training loop behind the `optax-ts` command (the `[train]` extra)."""
