"""The user-facing error type."""

from pydantic import ValidationError


class SufficeError(Exception):
    """Invalid input or configuration. The message is shown without a traceback."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


def format_validation_error(error: ValidationError) -> str:
    """Return the location and message of the first error in `error`, on one line."""
    first_error = error.errors()[0]
    location = ".".join(map(str, first_error["loc"]))
    return f"{location}: {first_error['msg']}" if location else first_error["msg"]
