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
    """An input may be valid, but is past one of our limits or in a form that we do not read."""


class SystemReadError(UncheckedError):
    """The storage or the operating system failed during a read, which says nothing about the file."""


class ExplainedError(Exception):
    """Internal: a failure that becomes a finding, with what to do about it."""

    def __init__(self, detail: str, remedy: str) -> None:
        super().__init__(detail)
        self.detail = detail
        self.remedy = remedy


class RefusalError(ExplainedError):
    """A repair was refused, because it would have been a guess."""


class NotRunError(ExplainedError):
    """A smoke test has no result because of the environment or the server, and not because of the adapter."""


class KeyRefusedError(NotRunError):
    """A server, or a proxy in front of it, does not let us use a route."""


class OtherServerError(NotRunError):
    """A server's reply does not have the form that this kind of server gives it."""


class NotVisibleError(NotRunError):
    """A server cannot open the folder that it was asked to load."""


class HttpError(Exception):
    """A server answered with an error status."""

    def __init__(self, status: int, message: str, *, from_api: bool) -> None:
        super().__init__(message)
        self.status = status
        self.from_api = from_api
        """Whether the reply has the form of the engine's own errors. A proxy's reply usually does not."""
