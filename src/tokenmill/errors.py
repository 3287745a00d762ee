"""The errors that tokenmill raises on purpose. Each message says where, what and what to do."""

from tokenmill.display import printable, redact


class TokenmillError(Exception):
    """The base of all errors here. Its message is safe for a terminal and for a log."""

    exit_code = 1

    def __init__(self, message: str) -> None:
        super().__init__(printable(redact(message)))


class UsageError(TokenmillError, ValueError):
    """A wrong call or recipe."""

    exit_code = 2


class InputError(TokenmillError):
    """A corpus or a tokenizer that cannot be used as it is."""


class DatasetError(TokenmillError):
    """A dataset that fails a check."""


class StorageError(TokenmillError):
    """A file, bucket or server that cannot be read or written."""


class MissingError(StorageError):
    """An object that does not exist."""


class TransientError(StorageError):
    """A storage fault that outlasted its retries, but may yet pass."""


class RestartBuild(TokenmillError):
    """The store changed under a build. Another pass mends that, and reuses the finished work."""
