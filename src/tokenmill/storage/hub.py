"""Lists a repository on the Hugging Face Hub, at one commit."""

from typing import Any, Literal, NamedTuple

from tokenmill.storage import access
from tokenmill.storage.records import FileInfo
from tokenmill.storage.retry import with_retries


class HubFile(NamedTuple):
    entry: FileInfo
    sha256: str | None  # The Hub knows it only for large files.


class Repository(NamedTuple):
    """A model or a dataset at one commit, with its card's metadata and its files by name."""

    commit: str
    card: dict[str, Any]
    files: dict[str, HubFile]


def repository(kind: Literal["model", "dataset"], name: str, revision: str | None) -> Repository:
    from huggingface_hub import HfApi

    root = f"hf://datasets/{name}" if kind == "dataset" else f"hf://{name}"
    access.require("SOURCES", root)
    info: Any = with_retries(
        "list",
        f"{root}@{revision or 'main'}",
        lambda: HfApi().repo_info(
            name, repo_type=kind, revision=revision, files_metadata=True, timeout=120
        ),
    )
    files = {}
    for file in info.siblings or ():
        entry = FileInfo(f"{root}@{info.sha}/{file.rfilename}", file.size, file.blob_id or info.sha)
        files[file.rfilename] = HubFile(entry, file.lfs.sha256 if file.lfs else None)
    return Repository(str(info.sha), info.card_data.to_dict() if info.card_data else {}, files)
