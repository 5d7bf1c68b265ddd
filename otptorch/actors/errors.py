"""What a call to an actor can raise, besides a mistake in the call itself."""

from otptorch.journal.causes import Raised


class ActorDied(Exception):
    """The actor at `.path` died before it answered, or has stopped for good. The call is not repeated."""

    def __init__(self, path: str, what: str) -> None:
        super().__init__(path, what)
        self.path = path

    def __str__(self) -> str:
        return f"{self.path} {self.args[1]}"


class ActorError(Exception):
    """An endpoint raised. Its exception arrives as text, so it does not matter what that held.

    `path` and `endpoint` say where. `type`, `message` and `traceback` are the exception's, as strings.
    """

    def __init__(self, path: str, endpoint: str, cause: Raised) -> None:
        super().__init__(path, endpoint, cause)
        self.path = path
        self.endpoint = endpoint
        self.type = cause.type
        self.message = cause.message
        self.traceback = cause.traceback

    def __str__(self) -> str:
        return f"{self.endpoint}() of {self.path} {self.args[2]}\n\n{self.traceback.rstrip()}"
