"""A whole store that release 0.1.0 wrote. Every later release must open it.

That release wrote store-v1 by building inputs/formats.yaml, inputs/stories-first.yaml and
inputs/stories.yaml, in this order, into an empty folder. The inputs are made up. The second version
of the stories loses one file and gains a larger one, and keeps the first version's tokenizer.

Never write store-v1 or inputs again, and never change the values here.
"""

import hashlib
import json
import shutil

import pytest

import tokenmill
from support.building import build_recipe, tokens_of

VERSIONS = {
    "formats": "35189b710044f863d1a2a1012a86b4e3294e78b078f1a00158e201e6d511aab3",
    "stories": "1cb5fbdcc5005524dfa571bfb8b51136ca271dd7067b5d45803e2410ddc80095",
}
FIRST_STORIES = "54b005acce2f89546541d2c2601599429d3118381ccf2262da3f778216bff19a"
TOKENIZERS = {
    "formats": "146f0446d241684bf1c7811fc7eebf52c3beaa8a492115de7764d0da667bd4b6",
    "stories": "46fdf03c67d624918eba8ba7b99e4c5a18d1b70c879ed8363c47a8c4b40ba605",
}
COSTLY_STAGES = ("extract", "train", "encode", "validate")
# Its cache has other keys.
REDONE_STAGES = ("extract", "encode", "validate")
FORMATS_TRAIN = [
    "Grüße from Parquet.",
    "Grüße from an Arrow stream.",
    "Grüße from an Arrow file.",
    "Grüße from JSON Lines.",
    "A lone \ufffd surrogate.",
    "Grüße from a JSON array.",
    "Grüße from CSV.",
    "Grüße from TSV.",
    "Grüße from a tar archive.",
    "Grüße from a zip's first member.",
    "Grüße from a zip's second member.",
    "Un café à 3 €,\ns'il vous plaît.\n",
    "The first line.",
    "The second line.",
    "One paragraph\nof two lines.",
    "Another, in 東京.",
    "pub fn one() -> u8 {\n    1\n}\n",
    "int main(void) {\n    return 0;\n}\n",
    "Hello. / Hello to you.",
    "Anyone here? / No.",
    "= Mills =\nThey grind.",
    "= Rivers =\nThey flow.\nThey flood.",
]


def texts(where, split):
    part, tokenizer = tokenmill.open_dataset(where)[split], tokenmill.load_tokenizer(where)
    documents = map(part.document, range(part.document_count))
    return [tokenizer.decode(ids, skip_special_tokens=True) for ids in documents]


def hashes(folder):
    return {
        path.relative_to(folder).as_posix(): hashlib.sha256(path.read_bytes()).hexdigest()
        for path in folder.rglob("*")
        if path.is_file()
    }


def objects_of(folder, version):
    """The shards, details, manifest and report of a version, by the format's description."""
    manifest = json.loads((folder / "versions" / f"{version}.json").read_bytes())
    parts = [manifest, *(s for split in manifest["splits"].values() for s in split["shards"])]
    named = {path for part in parts for key, path in part.items() if key.endswith("path") and path}
    return named | {f"versions/{version}.json", f"reports/{version}.html"}


def rebuild(inputs, store):
    return {name: build_recipe(store, inputs / f"{name}.yaml").result for name in VERSIONS}


def assert_same_tokens(results, frozen, redone):
    for name, result in results.items():
        released = frozen / "datasets" / name / "versions" / f"{VERSIONS[name]}.json"
        assert tokens_of(result.manifest) == tokens_of(released)
        ran = {stage for stage in COSTLY_STAGES if result.stages[stage]["ran"]}
        assert ran == set(redone), name


@pytest.fixture(scope="module")
def rebuilt(copy_of):
    """A copy of the store in which both datasets were built again, its inputs, and the results."""
    store, inputs = copy_of("store-v1"), copy_of("inputs")
    return store, inputs, rebuild(inputs, store)


@pytest.mark.parametrize("name", VERSIONS)
def test_each_dataset_opens_at_its_version_with_its_tokenizer(frozen, name):
    dataset = tokenmill.open_dataset(frozen / "datasets" / name)
    assert (dataset.version, dataset.tokenizer_sha256) == (VERSIONS[name], TOKENIZERS[name])
    assert tokenmill.load_tokenizer(frozen / "datasets" / name).sha256 == TOKENIZERS[name]


def test_the_documents_of_every_file_format_read_back(frozen):
    formats = frozen / "datasets" / "formats"
    assert texts(formats, "train") == FORMATS_TRAIN
    assert texts(formats, "test") == ["The first tale.", "The second tale spells <eos>."]
    origin = tokenmill.open_dataset(formats)["train"].origin(8)
    assert origin[:5] == ("records", "h.tar.zst", "inner/1.jsonl", 1, 8)


def test_both_versions_of_the_stories_read_back(stories):
    first = stories / "versions" / f"{FIRST_STORIES}.json"
    assert texts(first, "train")[0] == "Story 2-0: every is draft morning morning is."
    assert texts(stories, "train")[0] == "Story 1-0: slow sings the miller sings a by grinds."
    assert texts(stories, "train")[-1] == "Note 5: the miller owes 35 sacks of wheat."
    assert (
        texts(stories, "validation")[1] == "Story 1-11: bread a bread grinds by the bread a slow."
    )


@pytest.mark.parametrize(("name", "version"), [*VERSIONS.items(), ("stories", FIRST_STORIES)])
def test_every_version_verifies(cli, frozen, name, version):
    found = cli(
        "verify", frozen / "datasets" / name / "versions" / f"{version}.json", "--json"
    ).json
    assert (found["version"], found["damaged"]) == (version, [])


@pytest.mark.parametrize("name", VERSIONS)
def test_a_plan_keeps_the_tokenizer(cli, frozen, inputs, name):
    plan = cli("plan", inputs / f"{name}.yaml", "--store", frozen, "--json").json
    assert plan["tokenizer"]["action"] == "keep"


def test_a_rebuild_keeps_the_tokenizer_and_changes_no_published_file(rebuilt, frozen):
    store, _, results = rebuilt
    assert_same_tokens(results, frozen, REDONE_STAGES)
    before, after = hashes(frozen / "datasets"), hashes(store / "datasets")
    changed = {path for path in before if before[path] != after[path]}
    assert changed == {f"{name}/manifest.json" for name in VERSIONS}


def test_the_stories_keep_their_tokenizer_without_any_work_files(frozen, inputs, stories):
    retrained = tokenmill.train_tokenizer(texts(stories, "train"), vocab_size=300)
    assert retrained.sha256 != TOKENIZERS["stories"]
    shutil.rmtree(frozen / "work")
    released = tokens_of(stories)
    assert tokens_of(tokenmill.build(inputs / "stories.yaml", store=frozen).manifest) == released


def test_the_inputs_give_the_frozen_tokens_in_an_empty_store(inputs, store, frozen):
    for recipe, name, version in [
        ("formats.yaml", "formats", VERSIONS["formats"]),
        ("stories-first.yaml", "stories", FIRST_STORIES),
        ("stories.yaml", "stories", VERSIONS["stories"]),
    ]:
        released = tokens_of(frozen / "datasets" / name / "versions" / f"{version}.json")
        assert tokens_of(tokenmill.build(inputs / recipe, store=store).manifest) == released


def test_gc_after_a_rebuild_leaves_all_that_the_next_build_needs(cli, rebuilt, tmp_path):
    built, inputs, results = rebuilt
    store = shutil.copytree(built, tmp_path / "store")
    cli("gc", store, "--keep", 1, "--grace-days", 0, "--delete")
    for name, again in rebuild(inputs, store).items():
        assert cli("verify", store / "datasets" / name, "--json").json["damaged"] == []
        assert (again.status, again.version) == ("unchanged", results[name].version)
        assert not any(again.stages[stage]["ran"] for stage in COSTLY_STAGES)


def test_gc_removes_the_old_version_and_nothing_in_use(cli, frozen, inputs):
    store = frozen
    stories = store / "datasets" / "stories"
    own = objects_of(stories, FIRST_STORIES) - objects_of(stories, VERSIONS["stories"])
    before = hashes(store)

    cli("gc", store, "--keep", 1, "--grace-days", 0, "--delete")

    removed = before.keys() - hashes(store).keys()
    work = {path for path in removed if path.startswith("work/")}
    draft = hashes(inputs)["stories/draft.jsonl"]
    assert len(own) == 12
    assert removed - work == {f"raw/{draft}", *(f"datasets/stories/{path}" for path in own)}
    assert work
    for name in VERSIONS:
        assert cli("verify", store / "datasets" / name, "--json").json["damaged"] == []
    assert_same_tokens(rebuild(inputs, store), store, REDONE_STAGES)


def test_a_released_state_moves_from_the_first_stories_to_the_second(stories):
    first = tokenmill.open_dataset(stories, version=FIRST_STORIES)["train"]
    second = tokenmill.open_dataset(stories, version=VERSIONS["stories"])["train"]
    state = {"start": 2, "draws": 0, "seq_len": 256, "version": FIRST_STORIES}
    state |= {"split": "train", "order": "packed", "seed": 0}
    before, loader = (own.loader(256, 1, packing=True, epochs=1) for own in (first, second))
    loader.load_state_dict(state, move_on=True)
    samples = range(2, list(loader)[-1].consumed)
    trained = [first.text(own.document) for n in range(2) for own in before.origins(n)]
    rest = [second.text(own.document) for n in samples for own in loader.origins(n)]
    assert sorted(rest) == sorted(set(texts(stories, "train")) - set(trained))
