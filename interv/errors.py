"""The one exception that the library raises on purpose."""


class IntervError(ValueError):
    """A request that cannot be met. The message names the cause and the fix."""
