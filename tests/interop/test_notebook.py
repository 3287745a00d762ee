"""A build in a real Jupyter kernel, whose event loop is running."""

import pytest

from support.corpora import jsonl, texts, write

pytestmark = pytest.mark.interop


def test_a_build_shows_bars_and_a_summary_and_text_stays_text(tmp_path, prefect_url, monkeypatch):
    from nbclient import NotebookClient
    from nbformat.v4 import new_code_cell, new_notebook

    write(tmp_path, {"a.jsonl": jsonl(["<img src=x onerror=alert(1)> $x$", *texts(50)])})
    monkeypatch.setenv("PREFECT_API_URL", prefect_url)
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    monkeypatch.delenv("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL")
    cells = [
        "import asyncio, tokenmill\n"
        "assert asyncio.get_running_loop()\n"
        "recipe = {'name': 'n', 'sources': ['a.jsonl'], 'holdout': {}}\n"
        "result = tokenmill.build(recipe | {'tokenizer': {'train': {'vocab_size': 300}}})",
        "tokenmill.open_dataset(result.manifest)",
    ]
    notebook = new_notebook(cells=list(map(new_code_cell, cells)))
    NotebookClient(notebook, resources={"metadata": {"path": str(tmp_path)}}).execute()

    ([built], [shown]) = (cell.outputs for cell in notebook.cells)
    assert built["data"]["text/plain"].startswith("Published n, version ")
    assert '<progress value="' in built["data"]["text/html"]
    assert "&lt;img src=x" in shown["data"]["text/html"]
    assert "<img" not in shown["data"]["text/html"]
