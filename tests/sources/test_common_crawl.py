"""A crawl of 90,000 files, on a server that limits its rate."""

import functools
import gzip
import json
import threading
import time

import pytest

from support import web
from support.building import build, one_by_one, recipe_of
from support.cleaning import article, page, response
from support.corpora import write
from tokenmill import InputError
from tokenmill.pipeline.executors import choose_executor
from tokenmill.pipeline.executors.pool import Batch

PAGES = 8


def text(file, number):
    return article(file * PAGES + number, 1)


@functools.cache
def warc(file):
    """Its pages are mostly a script, so that it gives little text for its size."""
    noise = (f"<script>{article(-1 - n, 60)}</script>" for n in range(PAGES))
    pages = (page(text(file, n), head).encode() for n, head in enumerate(noise))
    return b"".join(gzip.compress(response(own), mtime=0) for own in pages)


def source(crawl, files):
    wanted = [text(file, n) for file in range(files) for n in range(PAGES)][:-1]
    listed = {"url_list": f"{crawl.url}/warc.paths.gz", "max_bytes": len("".join(wanted))}
    return listed, wanted


@pytest.fixture(autouse=True)
def large_files(monkeypatch, site):
    monkeypatch.setattr("tokenmill.sources.corpus.JOB_BYTES", 1000)
    monkeypatch.setattr("tokenmill.sources.sampling._SMALL_FILE_BYTES", 1000)


def test_only_the_files_that_a_build_reaches_are_asked_about(store):
    with web.Crawl(warc, time) as crawl:
        listed, wanted = source(crawl, 2)
        assert build(store, listed).texts() == wanted
        assert crawl.reached() == {("GET", 0): 1, ("GET", 1): 1, ("HEAD", 0): 3, ("HEAD", 1): 3}
    with web.Crawl(warc, time, files=400) as crawl:
        build(store, listed := source(crawl, 2)[0])
        crawl.requests.clear()
        assert not build(store, listed).ran
        assert crawl.reached() == {("HEAD", 0): 2, ("HEAD", 1): 2}


def test_a_preview_asks_only_about_the_files_that_it_samples(cli, tmp_path):
    with web.Crawl(warc, time, files=400) as crawl:
        write(
            tmp_path, {"r.json": json.dumps(recipe_of({"url_list": f"{crawl.url}/warc.paths.gz"}))}
        )
        cli("preview", "r.json")
        assert crawl.reached().total() == 24


def test_with_max_bytes_the_files_are_read_side_by_side_and_few_in_vain(store):
    rounds = []

    def execute(stage, store, jobs):
        rounds.extend([len(jobs)] * (jobs[0].kind == "extract"))
        return one_by_one(stage, store, jobs)

    with web.Crawl(warc, time, files=400) as crawl:
        listed, wanted = source(crawl, 60)
        assert build(store, listed, execute=execute).texts() == wanted
    assert len(rounds) <= 6 and sum(rounds[:3]) >= 40 and sum(rounds) <= 61, rounds


@pytest.mark.parametrize("status", [403, 503])
def test_a_client_that_is_shut_out_slows_down_until_it_is_let_in(store, clock, status):
    with web.Crawl(warc, clock, status, burst=12, files=400) as crawl:
        listed, wanted = source(crawl, 6)
        assert build(store, listed).texts() == wanted
    assert crawl.refusals


def test_all_workers_together_retry_once_a_second_after_the_time_that_is_asked(store, site):
    together, times = threading.Barrier(3), []
    site.files = {f"/{n}.txt": text(n, 0).encode() for n in range(3)}
    respond = site.respond

    def refuse_the_first_three(request):
        if request.command == "GET":
            times.append(time.time())
            if len(times) <= 3:
                wait = 1 + (together.wait(60) == 0)  # Only one is asked for the longer time.
                return web.reply(request, 403, headers={"Retry-After": wait})
        return respond(request)

    def execute(stage, store, jobs):
        if stage != "fetch":
            return one_by_one(stage, store, jobs)
        with choose_executor("processes", 3).open(print) as pool:
            pool.start_round(jobs)
            return [f.result()[0] for f in [pool.submit(Batch([job], store)) for job in jobs]]

    site.respond = refuse_the_first_three
    sources = [{"name": f"s{n}", "path": site.url + path} for n, path in enumerate(site.files)]
    assert len(build(store, sources, execute=execute).texts()) == 3
    assert len(times) == 6
    assert all(moment >= times[2] + 2 + n for n, moment in enumerate(times[3:]))


def test_a_missing_file_stops_only_a_build_that_reaches_it(store, site):
    site.files["/a.warc.gz"] = warc(0)
    paths = [f"{site.url}/a.warc.gz", f"{site.url}/b.warc.gz"]
    assert build(store, {"path": paths, "max_bytes": len(text(0, 0))}).texts() == [text(0, 0)]
    with pytest.raises(InputError, match=r"b\.warc\.gz: no file found"):
        build(store, {"path": paths})
