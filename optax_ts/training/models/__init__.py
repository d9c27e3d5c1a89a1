"""The networks that `optax-ts train` offers."""
