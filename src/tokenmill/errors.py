"""The errors that tokenmill raises on purpose. Each message says where, what and what to do."""

import importlib.util
import sys

from tokenmill.display import printable, redact


class TokenmillError(Exception):
    """The base of all of tokenmill's errors. Its message is safe for a terminal and for a log."""

    exit_code = 1

    def __init__(self, message: str) -> None:
        super().__init__(printable(redact(message)))


class UsageError(TokenmillError, ValueError):
    """A call or a recipe is wrong."""

    exit_code = 2


class NotAllowedError(UsageError):
    """An operator's allow-list does not cover a location."""


class InputError(TokenmillError):
    """A corpus or a tokenizer cannot be used as it is."""


class DatasetError(TokenmillError):
    """A dataset fails a check."""


class StorageError(TokenmillError):
    """A file, bucket or server cannot be read or written."""


class MissingError(StorageError):
    """An object does not exist."""


class TransientError(StorageError):
    """A storage fault outlasted its retries, but a later attempt may succeed."""


class RestartBuild(TokenmillError):
    """The store changed under a build, which must start again. Its finished jobs are reused."""


class DamagedBlobError(RestartBuild):
    """A file that an earlier job wrote is missing or damaged, so that job must run again."""

    def __init__(self, message: str, path: str = "") -> None:
        super().__init__(message)
        self.path = path  # It starts at the store's root.


def require_extra(extra: str, *modules: str) -> None:
    """Raises UsageError unless these modules, which an extra brings, are installed."""
    for module in modules:
        if module not in sys.modules and importlib.util.find_spec(module) is None:
            raise UsageError(
                f"{module} is needed for this, and is not installed. In tokenmill's folder, run: "
                f"pip install '.[{extra}]'"
            )
