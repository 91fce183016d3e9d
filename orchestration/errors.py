"""Failures that are not caused by the user's input."""


class WorkerError(RuntimeError):
    """A worker crashed or was lost. The message holds its traceback, if it left one."""


class WorkerLost(WorkerError):
    """A process died without an error of its own, so another try may succeed.

    Args:
        message: Says which process was lost.
        cause: The underlying error, as Ray reported it. It is kept as the attribute `cause`.
    """

    def __init__(self, message: str, cause: str) -> None:
        super().__init__(message)
        self.cause = cause
