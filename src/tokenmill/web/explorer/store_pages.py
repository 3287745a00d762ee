"""The pages on a store and on a dataset's versions. They need only manifests and the log."""

import functools
import json
import re
import shlex
from collections.abc import Iterator
from concurrent.futures import Future, wait
from threading import Lock, Thread
from typing import NamedTuple

from starlette.requests import Request
from starlette.responses import Response

from tokenmill.dataset import summary
from tokenmill.manage.changes import DocumentChange, changed_documents
from tokenmill.manage.query import Version
from tokenmill.manage.versions import diff
from tokenmill.manage.work_files import operator_report_url
from tokenmill.web.drops import meaning_of
from tokenmill.web.explorer.catalog import Catalog, all_warnings
from tokenmill.web.explorer.pages import VersionPage, render, stored_file, with_query
from tokenmill.web.explorer.table import MEMORY_LIMIT
from tokenmill.web.funnel import funnel_rows

_PATIENCE = 0.5  # A comparison that takes more seconds goes on while the page is shown.
_one_comparison = Lock()


def store(request: Request) -> Response:
    catalog: Catalog = request.app.state.catalog
    return render("store", places=catalog.places, datasets=catalog.summaries())


class Action(NamedTuple):
    label: str
    form: str | None  # The address of its form in the Prefect UI.
    command: str


def _actions(page: VersionPage) -> Iterator[Action]:
    dataset, version = page.dataset, page.manifest.version[:12]
    if not (last := dataset.last):
        return

    def action(label: str, name: str, command: str, *arguments: str) -> Action:
        form = with_query("/manage", {"dataset": dataset.name, "action": name, "version": version})
        line = shlex.join(["tokenmill", command, dataset.folder, *arguments])
        return Action(label, form if page.prefect_ui else None, line)

    if page.manifest.version != last.version:
        yield action("Roll back to this version", "rollback", "rollback", version)
    elif last.held:
        yield action("Release the hold", "release", "rollback", "--release")
    else:
        yield action("Hold at this version", "hold", "rollback", version, "--hold")
    if page.manifest.version in last.pinned:
        yield action("Unpin", "unpin", "pin", version, "--remove")
    else:
        yield action("Pin against gc", "pin", "pin", version)


def _loading_lines(page: VersionPage) -> str:
    folder, version = json.dumps(page.dataset.folder, ensure_ascii=False), page.manifest.version
    samples = "dataset.mixture()" if "mixture" in page.manifest.recipe else 'dataset["train"]'
    has_chats = any(source.framing for source in page.manifest.sources)
    long_chats = ', long_chats="truncate"' * has_chats
    return (
        "import tokenmill\n\n"
        f'dataset = tokenmill.open_dataset({folder}, version="{version[:12]}")\n'
        f"loader = {samples}.loader(seq_len=2048, global_batch_size=64{long_chats})"
    )


def version(request: Request) -> Response:
    page = VersionPage(request)

    def run_link(run: str | None) -> str | None:
        found = re.fullmatch(r"run ([0-9a-f-]{36})", run or "")
        return f"{page.prefect_ui}/runs/flow-run/{found[1]}" if found and page.prefect_ui else None

    return page.render(
        "version",
        warnings=all_warnings(page.dataset.folder, page.manifest),
        splits=summary.split_table(page.manifest),
        tokenizer_line=summary.tokenizer_line(page.manifest),
        loading=_loading_lines(page),
        actions=list(_actions(page)),
        run_link=run_link,
    )


def report(request: Request) -> Response:
    page = VersionPage(request)
    return stored_file(operator_report_url(page.dataset.folder, page.manifest.version))


@functools.lru_cache(4)
def _comparison(
    catalog: Catalog, folder: str, *versions: str
) -> Future[list[DocumentChange] | None]:
    old, new = (Version(folder, catalog.manifest(folder, version)) for version in versions)
    future: Future[list[DocumentChange] | None] = Future()

    def compare() -> None:
        try:
            with _one_comparison:
                future.set_result(changed_documents(old, new, memory_limit=MEMORY_LIMIT))
        except Exception as error:
            future.set_exception(error)

    Thread(target=compare, daemon=True).start()
    return future


def changes(request: Request) -> Response:
    page = VersionPage(request)
    dataset, new = page.dataset, page.manifest
    logged = [entry.version for entry in reversed(dataset.entries)]
    kept = [
        own for own in dict.fromkeys([*logged, *sorted(dataset.stored)]) if own in dataset.stored
    ]
    others = [own for own in kept if own != new.version]
    since = dataset.version_before(new.version)
    since = since if since in others else next(iter(others), None)
    if "since" in page.query:
        since = dataset.version_starting(page.query["since"])
    if since is None:
        return page.render("changes", others=others, found=None)
    old = page.catalog.manifest(dataset.folder, since)
    future = _comparison(page.catalog, dataset.folder, since, new.version)
    if (is_ready := bool(wait([future], _PATIENCE).done)) and future.exception():
        _comparison.cache_clear()
    documents = future.result() if is_ready else None
    return page.render(
        "changes", others=others, found=diff(old, new), is_ready=is_ready, documents=documents
    )


def funnel(request: Request) -> Response:
    page = VersionPage(request)
    funnels = [(source, funnel_rows(page.manifest, source)) for source in page.manifest.sources]
    return page.render("funnel", funnels=funnels, meaning_of=meaning_of)
