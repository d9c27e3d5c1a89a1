"""Lets `python -m optax_ts` stand for the `optax-ts` command."""

import sys

from optax_ts.training.cli import main

if __name__ == "__main__":
    sys.exit(main())
