"""How long the explorer's pages take on ten million documents."""

import re
import subprocess
import time

import httpx
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from bench import Bench
from measure import megabytes, row, table

_COUNT = 10**7
_PAGES = {
    "The store": "/",
    "A version": "",
    "The funnel": "funnel",
    "Documents": "documents",
    "Their last page": f"documents?page={_COUNT // 20}",
    "A random sample": "documents?order=random&seed=1",
    "Filtered and sorted": "documents?reason=published&attribute=score&op=>&value=0.5&order=lowest",
    "One id": "documents?within=name&q=page-7654321",
    "A published document": "documents/1-1000",
    "A threshold": "thresholds?attribute=score",
    "The same, moved": "thresholds?attribute=score&limit=0.1",
    "The commonest of 100,000 domains": "thresholds?attribute=domain",
    "Near copies": "copies",
    "A batch": "training?step=1000",
    "Changes, while the documents are compared": "changes",
}


def build_ten_million(bench: Bench) -> str:
    """Returns a dataset with two versions. One document in a hundred is a near copy."""
    rng, numbers = np.random.default_rng(0), np.arange(_COUNT)

    def spelled(before: str, values: np.ndarray, after: object = "") -> pa.Array:
        return pc.binary_join_element_wise(before, pa.array(values).cast(pa.string()), after, "")

    is_copy = numbers % 100 == 1
    columns = {
        "text": spelled("", numbers - is_copy, pa.array(np.where(is_copy, "!", ""))),
        "name": spelled("page-", numbers),
        "domain": spelled("site", rng.integers(100_000, size=_COUNT), ".test"),
        "score": rng.random(_COUNT),
    }
    pq.write_table(pa.table(columns), path := bench.empty("ten-million") / "pages.parquet")
    source = {
        "name": "web",
        "path": str(path),
        "id_field": "name",
        "attributes": ["score", "domain"],
    }
    for limit in (0.2, 0.3):
        built = bench.build(
            again=limit > 0.2,
            server=bench.prefect_url,
            sources=[source],
            dedup={"near": 0.8},
            steps=[{"where": [{"field": "score", "op": ">", "value": limit}]}],
            shard_size="4MB",
        )
    return str(built.result["manifest"]).removesuffix("/manifest.json")


def time_pages(python: str, dataset: str) -> None:
    """Each page is timed as it is first asked for, in one process."""
    command = [python, "-m", "tokenmill", "explore", dataset, "--port", "0"]
    table("The explorer on ten million documents", "page", "seconds", "memory so far")
    with (
        subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server,
        httpx.Client(trust_env=False, follow_redirects=True, timeout=600) as client,
    ):
        assert server.stdout
        link = server.stdout.readline().split()[-1]
        address, status = link.partition("/?")[0], f"/proc/{server.pid}/status"

        def timed(name: str, page: str, until_gone: str = "\0") -> None:
            path = page if page == "/" else f"/datasets/{dataset.rpartition('/')[2]}/current/{page}"
            started = time.perf_counter()
            while until_gone in client.get(address + path).raise_for_status().text:
                pass
            seconds = time.perf_counter() - started
            with open(status) as file:
                (peak,) = re.findall(r"VmHWM:\s*(\d+)", file.read())
            row(name, seconds, megabytes(1024 * int(peak)))

        try:
            client.get(link)
            for name, page in _PAGES.items():
                timed(name, page)
            timed("The rest of that comparison", "changes", "data-pending")
            timed("A search, up to its first answer", "documents?q=no+such+text")
        finally:
            server.terminate()


def explorer(bench: Bench) -> None:
    time_pages(bench.python, build_ten_million(bench))
