"""Faults that a user can act on. Each message is one line that names the cause."""


class StartupError(Exception):
    """The server cannot start with this model, machine or setting."""


class RequestError(Exception):
    """One request cannot be served. Each wire protocol renders this in its own shape."""

    def __init__(self, message: str, *, status: int = 400, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.param = param
