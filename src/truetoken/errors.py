"""Every error that truetoken raises on purpose. Each message is one line for the user."""


class TruetokenError(Exception):
    """The root of our errors."""


class LoadError(TruetokenError):
    """The model or the server cannot start."""


class UnsupportedModelError(LoadError):
    """The checkpoint is sound, but this backend cannot give its true numbers."""


class MissingExtraError(LoadError):
    """A feature needs an optional part of the package."""

    @classmethod
    def naming(cls, extra: str, reason: str) -> "MissingExtraError":
        return cls(f'{reason}; in a clone of truetoken, run: pip install ".[{extra}]"')


class InvalidRequestError(TruetokenError, ValueError):
    """The caller's mistake. `param` names the field, and `code` is OpenAI's where one fits."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.code = code


class ModelNotFoundError(InvalidRequestError):
    """The request names a model that is not the one served."""


class OverloadedError(TruetokenError):
    """The queue is full. The same request may succeed later."""


class GenerationError(TruetokenError):
    """A fault of ours ended a request."""


class EngineDeadError(GenerationError):
    """The engine has stopped and serves nothing more."""
