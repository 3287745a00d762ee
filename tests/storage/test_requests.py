"""What a build costs in requests to S3."""

import pytest

from support.building import build
from support.corpora import jsonl, texts, write
from tokenmill import storage


@pytest.mark.parametrize("path", ["{}/a.jsonl", "{}", "{}/*.jsonl", "{}.jsonl"])
def test_a_build_with_nothing_new_takes_at_most_15_requests_for_each_source(
    s3, proxy, small_tokenizer, path
):
    def requests(count):
        sources = [f"{s3}/in/{path.format(number)}" for number in range(count)]
        settings = {"tokenizer": small_tokenizer, "holdout": {"validation": 0.3}}
        build(f"{s3}/store-{count}", sources, **settings)
        proxy.requests.clear()
        built = build(f"{s3}/store-{count}", sources, **settings)
        assert (built.result.status, len(built.shards("validation"))) == ("unchanged", count)
        return len(proxy.requests)

    for number in range(6):
        content = jsonl(texts(30, number))
        write(f"{s3}/in", {f"{number}/a.jsonl": content, f"{number}.jsonl": content})
    few, many = requests(2), requests(6)
    assert many - few <= 15 * 4
    assert few <= 45 + 15 * 2


@pytest.mark.parametrize(
    ("wanted", "page_size", "may_list", "requests"),
    [
        (range(20), 1000, True, 1),
        (range(20), 6, True, 5),
        (range(0, 20, 5), 2, True, 5),
        (range(17, 22), 1000, True, 3),
        (range(4), 1000, False, 5),
    ],
)
def test_sizes_come_from_a_listing_while_that_is_cheaper(
    s3, aws, wanted, page_size, may_list, requests
):
    write(s3, {f"{number:02}.bin": b"x" * number for number in range(20)})
    aws.page_size = page_size
    aws.choose = lambda request: None if may_list or "list-type" not in request.path else "403"
    aws.requests.clear()
    expected = {f"{s3}/{number:02}.bin": number if number < 20 else None for number in wanted}
    assert storage.sizes(expected) == expected
    assert len(aws.requests) <= requests
