"""What a call to an actor can raise, besides a mistake in the call itself."""

from otptorch.journal.causes import Raised


class ActorDied(Exception):
    """The actor died before it answered, or has stopped for good. The call is not repeated.

    Attributes:
        path: The actor's path.

    Example:
        ```python
        try:
            total = await counter.add.call_one(1)
        except otp.ActorDied:
            total = await counter.add.call_one(1)  # This waits for the replacement.
        ```
    """

    def __init__(self, path: str, what: str) -> None:
        super().__init__(path, what)
        self.path = path

    def __str__(self) -> str:
        return f"{self.path} {self.args[1]}"


class ActorError(Exception):
    """An endpoint raised. If the caller has that exception's class, this is an instance of it too.

    Attributes:
        path: The actor's path.
        type: The name of the exception's class.
        message: Its message.
        traceback: Its traceback, as text.

    Example:
        ```python
        try:
            await table.get.call_one("absent")
        except KeyError as error:
            print(error.args, error.path)
        ```
    """

    def __init__(self, path: str, endpoint: str, cause: Raised) -> None:
        # Not super(): the next class may be the endpoint's own, whose constructor we know nothing of.
        BaseException.__init__(self, path, endpoint, cause)
        self.path = path
        self.endpoint = endpoint
        self.type = cause.type
        self.message = cause.message
        self.traceback = cause.traceback
        self._cause = cause

    def __str__(self) -> str:
        return f"{self.endpoint}() of {self.path} {self._cause}\n\n{self.traceback.rstrip()}"

    def __repr__(self) -> str:
        return f"<ActorError: {self.endpoint}() of {self.path} {self._cause}>"


class Deadlock(RuntimeError):
    """Actors wait for each other in a cycle. One of their calls raises this, so that the others can go on.

    Attributes:
        actors: Their paths. Each waits for the next, and the last for the first.
    """

    def __init__(self, message: str, actors: tuple[str, ...] = ()) -> None:
        super().__init__(message)
        self.actors = actors
