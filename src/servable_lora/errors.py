"""The package's exceptions."""


class UsageError(ValueError):
    """A wrong call. The message names the cause and the remedy."""


class PreflightError(RuntimeError):
    """The training set-up cannot give an adapter that vLLM serves."""


class NotServableError(RuntimeError):
    """A checkpoint is not servable, and the callback was given `on_failure="raise"`."""


class ReadError(Exception):
    """An input could not be read. Internal: the message becomes a finding, so it holds no adapter path."""


class UncheckedError(ReadError):
    """An input may be sound, but is past one of our limits or in a form that we do not read."""
