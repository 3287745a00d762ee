"""A tokenizer's folder gives the ids and roles that `AutoTokenizer` gives, or is refused."""

import shutil

import pytest

import tokenmill
from support.building import build
from support.corpora import jsonl, write
from support.tokenizer_folders import (
    ACCEPTED,
    END,
    GPT2,
    PAIR,
    STOP,
    THINK,
    file,
    files,
    listing,
    saved,
    token,
)
from tokenmill import InputError
from tokenmill.dataset.versions import read_manifest
from tokenmill.manage.verify import verify

# With ignore_class, each of these follows its tokenizer.json.
IN_DOUBT = [
    (files(**GPT2, add_prefix_space=True), r"add_prefix_space: false\).*add_prefix_space: true"),
    (files(file(normalizer={"type": "Lowercase"}), **GPT2), "normalizer Lowercase, .* builds none"),
    (files(tokenizer_class="Qwen2Tokenizer"), "normalizer none, .*Qwen2Tokenizer.* builds NFC"),
    (files(None, {"config.json": {"model_type": "qwen2"}}), "Qwen2Tokenizer"),
    (files(tokenizer_class="BertTokenizer"), "model BPE, .* builds WordPiece"),
    (files(tokenizer_class="CLIPTokenizer"), 'tokenizer_class of .* is "CLIPTokenizer"'),
    (files(None, {"config.json": {"model_type": "clip"}}, tokenizer_class=None), "model_type"),
    (files(auto_map={"AutoTokenizer": ["own.Own", None]}), "auto_map"),
    (files(fix_mistral_regex=True), "fix_mistral_regex"),
    (files(file({259: THINK}), **GPT2, added_tokens_decoder=listing()), '"<think>", which GPT2'),
]
HOLED = file()
HOLED["model"]["vocab"]["~"] = 300
REFUSED = [
    (files(file({300: STOP})), r'tokenizer.json of .* "<stop>" the id 300, .* give it 259'),
    (files(added_tokens_decoder={300: STOP}), "tokenizer_config.json of .* the id 300"),
    (files(None, {"added_tokens.json": {"<x>": 300}}), "added_tokens.json of .* the id 300"),
    (files(file({259: THINK}), added_tokens_decoder=listing(STOP)), "id 259, .* give it 260"),
    (files(added_tokens_decoder={259: token("AB")}), "id 259, .* give it 257"),
    (files(HOLED, pad_token="<p>"), '"<p>" to a vocabulary with a hole'),
    (files(added_tokens_decoder=[1]), "tokenizer_config.json of .* is damaged"),
    (files(eos_token=5), "tokenizer_config.json of .* is damaged"),
    (files(None, {"added_tokens.json": "{"}), "added_tokens.json of .* is damaged"),
    (PAIR, "do not say how text is split.*GPT2Tokenizer"),
    (PAIR | {"tokenizer_config.json": GPT2, "merges.txt": "A C\n"}, "merges.txt of .* is damaged"),
]


@pytest.mark.parametrize("name", ACCEPTED)
def test_a_folder_gives_its_ids_and_roles_and_saves_them(tmp_path, name):
    case = ACCEPTED[name]
    tokenizer = tokenmill.load_tokenizer(saved(tmp_path, case.files))
    assert tokenizer.encode(case.text) == case.ids
    assert {key: tokenizer.id(key) for key in case.roles | case.added} == case.roles | case.added
    tokenizer.save(tmp_path / "copy")
    copy = tokenmill.load_tokenizer(tmp_path / "copy")
    assert (copy.file, copy.special_tokens) == (tokenizer.file, tokenizer.special_tokens)


@pytest.mark.parametrize(
    "name",
    [
        "tokens only in added_tokens.json",
        "an ordinary pad",
        "vocabulary and merges with a model type",
    ],
)
def test_a_build_from_the_hub_publishes_those_ids(store, data, hub, tmp_path, name):
    case = ACCEPTED[name]
    saved(tmp_path / "t", case.files)
    hub.commit("org/model", {p.name: p.read_bytes() for p in tmp_path.glob("t/*")}, kind="models")
    write(data, {"a.jsonl": jsonl([case.text])})
    built = build(store, data, tokenizer={"load": "org/model"}, framing="none")
    assert (built.documents(), built.result.warnings) == ([case.ids], [])
    assert verify(built.folder, read_manifest(built.result.manifest)).damaged == []


@pytest.mark.parametrize(("contents", "cause"), REFUSED)
def test_files_that_contradict_themselves_are_refused(tmp_path, contents, cause):
    with pytest.raises(InputError, match=cause):
        tokenmill.load_tokenizer(saved(tmp_path, contents))


@pytest.mark.parametrize(("contents", "cause"), IN_DOUBT)
def test_a_class_that_may_give_other_ids_is_refused_unless_ignored(tmp_path, contents, cause):
    with pytest.raises(InputError, match=f"{cause}.*ignore_class"):
        tokenmill.load_tokenizer(saved(tmp_path, contents))
    followed = tokenmill.load_tokenizer(tmp_path, ignore_class=True)
    assert followed.file == (tmp_path / "tokenizer.json").read_bytes()


def test_a_split_at_digits_is_kept_with_a_warning(tmp_path):
    digits = {"type": "Digits", "individual_digits": True}
    sequence = {"type": "Sequence", "pretokenizers": [digits, file()["pre_tokenizer"]]}
    saved(tmp_path, files(file(pre_tokenizer=sequence), **GPT2))
    with pytest.warns(UserWarning, match="splits at each digit.*ignore_class"):
        assert tokenmill.load_tokenizer(tmp_path).original_sha256 is None


def test_an_ordinary_token_stays_reserved_if_it_is_more_than_a_pad(tmp_path):
    tokenizer = tokenmill.load_tokenizer(saved(tmp_path, files(pad_token="!", eos_token="!")))
    with pytest.raises(InputError, match='encodes to the special token "!"'):
        tokenizer.encode("A!")


def test_saving_over_a_folder_leaves_none_of_its_added_tokens(tmp_path):
    tokenizer = tokenmill.load_tokenizer(saved(tmp_path, files()))
    saved(tmp_path, {"added_tokens.json": {"<old>": 259}})
    tokenizer.save(tmp_path)
    assert tokenmill.load_tokenizer(tmp_path) == tokenizer


def test_files_and_settings_that_change_no_id_change_no_version(tmp_path, data):
    load = {"load": saved(tmp_path / "t", files(**GPT2))}
    first = build(tmp_path / "a", write(data, {"a.txt": "A"}), tokenizer=load)
    saved(tmp_path / "t", {"config.json": {"model_type": "gpt2"}, "added_tokens.json": {END: 258}})
    second = build(tmp_path / "b", data, tokenizer=load | {"ignore_class": True})
    assert first.version == second.version


@pytest.fixture
def with_added_tokens(data, tmp_path):
    write(data, {"a.txt": "<think>"})
    saved(tmp_path / "t", ACCEPTED["tokens only in added_tokens.json"].files | files())
    return tmp_path / "t"


def test_a_side_file_that_changes_ids_stops_a_build_until_it_is_retrained(
    store, data, with_added_tokens
):
    load, side_file = {"load": str(with_added_tokens)}, with_added_tokens / "added_tokens.json"
    side_file.rename(data.parent / "aside")
    assert len(build(store, data, tokenizer=load).documents()[0]) == 8
    (data.parent / "aside").rename(side_file)
    with pytest.raises(InputError, match=r"which has other tokens or settings. Pass --retrain"):
        build(store, data, tokenizer=load)
    assert build(store, data, tokenizer=load, retrain=True).documents() == [[259, 258]]


def test_a_dataset_outlasts_the_server_of_its_tokenizer(store, data, with_added_tokens, site):
    site.files.update(
        {f"/t/{path.name}": path.read_bytes() for path in with_added_tokens.iterdir()}
    )
    load = {"load": f"{site.url}/t"}
    assert build(store, data, tokenizer=load).documents() == [[259, 258]]
    site.files.clear()
    shutil.rmtree(f"{store}/work")
    again = build(store, data, tokenizer=load)
    assert (again.result.status, again.result.warnings) == ("unchanged", [])
