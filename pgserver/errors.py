"""The one error that ends the daemon."""


class StartError(Exception):
    """The daemon cannot start. The text is one line for the operator."""
