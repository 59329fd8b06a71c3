"""Says in an error which public function it came from."""

import contextlib


# A class, because a generator's context manager cannot be pickled, nor a function that it decorates.
class errors_from(contextlib.ContextDecorator):
    """Puts `name` in front of the message of a `TypeError` or `ValueError`."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None and kind in (TypeError, ValueError) and len(error.args) == 1:
            error.args = (f"{self._name}: {error.args[0]}",)
