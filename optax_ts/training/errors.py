"""The error that the command shows as one line, without a traceback."""


class UserError(Exception):
    """A problem that the user can fix. The message names the cause and the remedy, in one line.

    It names an argument in backticks, as `seed` or `seed=3`. The command rewrites those as flags.
    """


class Stopped(KeyboardInterrupt):
    """A run was asked to stop, and has saved its state in the folder that is its argument."""
