"""The one storage layer: folders and S3 to read and write; HTTP and any fsspec URL to read."""

from tokenmill.storage.entry import Entry, Login
from tokenmill.storage.objects import (
    Draft,
    abort_upload,
    create_bucket,
    draft,
    open_uploads,
    read,
    read_if_present,
    read_small,
    remove,
    require_conditional_writes,
    sizes,
    stat,
    stream,
    swap,
    walk,
    width,
    write,
)

__all__ = [
    "Draft",
    "Entry",
    "Login",
    "abort_upload",
    "create_bucket",
    "draft",
    "open_uploads",
    "read",
    "read_if_present",
    "read_small",
    "remove",
    "require_conditional_writes",
    "sizes",
    "stat",
    "stream",
    "swap",
    "walk",
    "width",
    "write",
]
