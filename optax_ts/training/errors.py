"""The error that the command shows as one line, without a traceback."""


class UserError(Exception):
    """A problem that the user can fix. The message names the cause and the remedy, in one line."""
