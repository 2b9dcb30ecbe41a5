"""The error that users can fix themselves."""


class InputError(ValueError):
    """A bad call or bad input. The command line prints the message alone and exits with 2."""
