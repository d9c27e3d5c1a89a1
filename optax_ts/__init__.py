"""The stochastic two-step optimizer for Optax."""
