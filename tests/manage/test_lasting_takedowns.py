"""What was taken down stays down, whatever changes in the recipe, the sources or the list."""

import hashlib
import io
import shutil
import tarfile

import pytest

from support.building import build
from support.cleaning import article, page, response
from support.corpora import jsonl, write
from support.shapes import SPECIAL, merges_across_words, shaped
from tokenmill import DatasetError, InputError

LETTER = " A letter  that must go.\n"
OTHERS = ["The first page.", "The second page."]
SQUEEZE = {"replace": {"pattern": " +", "with": " "}}
SHOUT = {"replace": {"pattern": "letter", "with": "LETTER"}}


def sha256(text):
    return hashlib.sha256(text.encode()).hexdigest()


@pytest.fixture
def built(store, data, tmp_path, small_tokenizer):
    """Builds with a list of these lines, or with no list."""
    write(data, {"a.jsonl": jsonl([OTHERS[0], LETTER, OTHERS[1]])})

    def run(lines, source=(), **settings):
        if lines is not None:
            settings["exclude"] = f"{write(tmp_path, {'list': chr(10).join(lines)})}/list"
        settings.setdefault("tokenizer", small_tokenizer)
        return build(store, {"name": "web", "path": str(data), **dict(source)}, **settings)

    return run


def found(cli, dataset, *options):
    return cli("find", dataset.folder, *options).out.splitlines()


def test_find_gives_the_hash_of_the_text_as_it_was_read(built, cli):
    (line,) = found(cli, built(None, {"steps": [SQUEEZE, SHOUT]}), "--text", "LETTER that")
    assert line.startswith(sha256(LETTER))


@pytest.mark.parametrize(
    "later", [{"steps": [SHOUT]}, {}, {"strip": True}, {"template": "{text}!", "name": "other"}]
)
@pytest.mark.parametrize("listed", [LETTER, " A letter that must go.\n"])
def test_it_outlasts_changes_to_steps_and_to_reading(built, store, later, listed):
    lines = [sha256(listed)]  # The second is the text after the step, as a copy's `find` gives it.
    assert built(lines, {"steps": [SQUEEZE]}).texts() == OTHERS
    shutil.rmtree(f"{store}/work")
    second = built(lines, later)
    assert [text.rstrip("!") for text in second.texts()] == OTHERS
    assert built(lines, later).version == second.version


@pytest.mark.parametrize("later", [{"steps": [SHOUT]}, {"strip": True}])
def test_a_line_holds_if_the_recipe_changes_as_it_is_added(built, later):
    built(None, {"steps": [SQUEEZE]})
    assert built([sha256(" A letter that must go.\n")], later).texts() == OTHERS


def test_it_outlasts_a_filter_that_hides_the_document_for_a_while(built):
    lines, hide = [sha256(" A letter that must go.\n")], {"drop_matching": {"pattern": "letter"}}
    built(lines, {"steps": [SQUEEZE]})
    assert built(lines, {"steps": [hide]}).source["dropped"] == {"drop_matching": 1}
    assert built(lines, {"strip": True}).texts() == OTHERS


def test_a_text_that_steps_make_equal_to_it_goes_too(built, data):
    write(data, {"b.jsonl": jsonl([LETTER.replace("must", "  must")])})
    assert built([sha256(LETTER)], {"steps": [SQUEEZE]}, dedup=True).texts() == OTHERS


def test_other_boundaries_stop_the_build(built, data):
    write(data, {"a.jsonl": jsonl([*OTHERS, LETTER])})
    built([sha256(LETTER)])
    with pytest.raises(InputError, match=r"`exclude`.*matched record 3.*--allow-restore"):
        built([sha256(LETTER)], {"join": {"rows": 3}})
    write(data, {"a.jsonl": jsonl(OTHERS)})
    for flag in (True, False):
        joined = built([sha256(LETTER)], {"join": {"rows": 3}}, allow_restore=flag)
        assert joined.texts() == ["\n".join(OTHERS)]


def test_a_document_may_leave_its_source(built, data):
    built([sha256(LETTER)])
    write(data, {"a.jsonl": jsonl(OTHERS)})
    assert built([sha256(LETTER)]).texts() == OTHERS
    assert built([sha256(LETTER)], {"strip": True}).texts() == OTHERS


@pytest.mark.parametrize("leaves", ["never", "later", "at once"])
def test_no_near_duplicate_takes_its_place(built, data, leaves):
    original, others, near = article(0), [article(1), article(2)], {"dedup": {"near": 0.8}}
    variants = [f"{original} Share this.", f"Reposted. {original}"]
    write(data, {"a.jsonl": jsonl([*others, original, variants[0]])})
    assert built(None, **near).texts() == [*others, original]
    if leaves != "at once":
        assert built([sha256(original)], **near).source["dropped"] == {"excluded": 2}
    write(data, {"a.jsonl": jsonl([*others, *[original] * (leaves == "never"), *variants])})
    assert built([sha256(original)], **near).texts() == others
    assert built([sha256(original)]).texts() == others


def test_a_takedown_does_not_creep_along_a_chain_of_small_edits(built, data):
    words = [f"w{number}" for number in range(400)]
    chain = [" ".join(words[start : start + 200]) for start in (0, 25, 50, 75, 100)]
    write(data, {"a.jsonl": jsonl(chain)})
    runs = [built([sha256(chain[0])], dedup={"near": 0.7}) for _ in range(3)]
    assert [run.texts() for run in runs] == [[chain[2], chain[4]]] * 3


@pytest.mark.parametrize("lines", [[], ["# nothing"], [sha256("another")], None])
@pytest.mark.parametrize("has_record", [True, False])
def test_taking_a_line_off_needs_a_flag(built, store, lines, has_record):
    first = built([sha256(LETTER)])
    if not has_record:
        shutil.rmtree(f"{store}/takedowns")
    with pytest.raises(InputError, match=r"`exclude`.*Nothing was published.*--allow-restore"):
        built(lines)
    assert built([sha256(LETTER)]).version == first.version
    assert LETTER in built(lines, allow_restore=True).texts()
    assert built(lines).result.status == "unchanged"


@pytest.mark.parametrize("has_record", [True, False])
def test_a_rollback_past_a_takedown_needs_the_flag(built, cli, data, store, has_record):
    before, after = built(None), built([sha256(LETTER)])
    write(data, {"b.jsonl": jsonl(["A later page."])})
    built([sha256(LETTER)])
    if not has_record:
        shutil.rmtree(f"{store}/takedowns")
    assert after.version[:12] in cli("rollback", after.folder).out
    assert "--allow-restore" in cli("rollback", after.folder, code=1).err
    assert before.version[:12] in cli("rollback", after.folder, "--allow-restore").out


def test_a_damaged_record_stops_the_build(built, store):
    built([sha256(LETTER)])
    write(store, {"takedowns/test.json": "{"})
    with pytest.raises(DatasetError, match=r"takedowns/test\.json.*is damaged"):
        built([sha256(LETTER)])


@pytest.mark.parametrize(
    ("id", "line"),
    [("n-7", "n-7  # May"), (7, "7"), ("a b#c", '"a b#c"'), ("ab" * 20,) * 2, ("ab" * 32,) * 2],
)
def test_a_line_may_be_an_id_and_takes_exact_duplicates_along(built, data, id, line):
    rows = zip([id, "x", "y", "z"], [LETTER, *OTHERS, LETTER], strict=True)
    write(data, {"a.jsonl": jsonl({"key": key, "text": text} for key, text in rows)})
    assert built([line], {"id_field": "key"}).texts() == OTHERS
    assert built([line]).texts() == OTHERS


@pytest.mark.parametrize(
    "url",
    [
        "https://a.test/u/?to=ida@b.test",
        "HTTP://WWW.A.test:80/u?to=ida%40b.test#top",
    ],
)
def test_a_line_may_be_a_url_in_any_spelling_and_before_redact(built, data, cli, url):
    (data / "a.jsonl").unlink()
    urls = [f"https://a.test/u/?to={name}@b.test" for name in ("ole", "ida")]
    pages = [response(page(article(n)).encode(), url) for n, url in enumerate(urls)]
    write(data, {"a.warc": b"".join(pages)})
    source = {"steps": [{"redact": ["email"]}]}
    whole = built(None, source)
    (line,) = found(cli, whole, "--id", url)
    assert line.startswith(sha256(whole.texts()[1]))
    assert built([url], source).texts() == whole.texts()[:1]


@pytest.mark.parametrize(
    ("line", "source", "message"),
    [
        ("n-7", {}, "line 2.*no document has an id. Set id_field"),
        ("https://a.test/", {"id_field": "text"}, "line 2.*no document has a URL. Set id_field"),
        ("unknown  version 1cb5fbdcc500", {}, "line 2.*is not one URL or id"),
    ],
)
def test_a_line_that_can_match_nothing_is_refused(built, line, source, message):
    with pytest.raises(InputError, match=message):
        built([sha256(LETTER), line], source)


def repeating_tar(documents):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as archive:
        for text in documents:
            member = tarfile.TarInfo("same.txt")
            member.size = len(text.encode())
            archive.addfile(member, io.BytesIO(text.encode()))
    return file.getvalue()


@pytest.mark.parametrize("kind", ["tar", "separators"])
@pytest.mark.parametrize("shard_size", [10, 1000])
def test_find_tells_apart_documents_with_one_origin(built, data, tmp_path, cli, kind, shard_size):
    documents = [f"Cafe\u0301 number {number}." for number in range(12)]
    (data / "a.jsonl").unlink()
    write(data, {"a": repeating_tar(documents) if kind == "tar" else "|".join(documents)})
    source = {} if kind == "tar" else {"documents": {"separator": "|"}}
    file = shaped("qwen-3", merges_across_words(documents, 300, True))
    folder = write(tmp_path / "model", {"tokenizer.json": file})
    tokenizer = {"load": folder, "special_tokens": {"eos": SPECIAL}}
    dataset = built(None, source, tokenizer=tokenizer, shard_size=shard_size)
    lines = found(cli, dataset, "--text", "number")
    assert [line[:64] for line in lines] == list(map(sha256, documents))
