"""The one error that users are expected to meet."""


class InputError(ValueError):
    """A file, option or checkpoint cannot be used. The message names the cause and the fix."""
