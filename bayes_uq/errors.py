"""The errors that users are expected to meet."""


class InputError(ValueError):
    """A file, option or checkpoint cannot be used. The message names the cause and the fix."""


class RunError(InputError):
    """A run cannot go on, though nothing is wrong with its input: a disk is full, a server gone."""
