"""Errors that name a cause and a remedy. The command line prints them without a traceback."""


class FirstwordError(Exception):
    """The base of every error that firstword raises on purpose."""


class OptionError(FirstwordError, ValueError):
    """An engine option is unknown, malformed or impossible on this machine."""


class ModelError(FirstwordError):
    """A model cannot be found, read or run."""


class RequestError(FirstwordError, ValueError):
    """A request is invalid. `param` names the field at fault, and `code` is for API clients."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param, self.code = param, code


class EngineError(FirstwordError):
    """The engine could not finish a valid request."""


class QueueFullError(EngineError):
    """Too many requests are waiting. The same request may succeed later."""


class RanksLostError(EngineError):
    """The processes that hold the model have died or hung, or did not start."""


class UnavailableError(EngineError):
    """The engine is not running: it is still loading, closed or has stopped."""
