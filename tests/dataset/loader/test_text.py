"""A dataset's text: its documents, the bytes of its tokens, and its display in a notebook."""

import subprocess
import sys
from html.parser import HTMLParser

import pytest

from support.building import build
from support.corpora import jsonl, texts, write
from support.shapes import BYTE_LEVEL, SHAPES, SPECIAL, merges_across_words, shaped


@pytest.mark.parametrize("framing", ["none", "bos+eos"])
def test_a_documents_text_has_no_framing(store, data, framing):
    documents = texts(20)
    dataset = build(store, write(data, {"a.jsonl": jsonl(documents)}), framing=framing).open()
    assert [dataset["train"].text(number) for number in range(20)] == documents
    assert dataset.tokenizer.sha256 == dataset.tokenizer_sha256


@pytest.mark.parametrize("shape", SHAPES)
def test_the_bytes_of_the_tokens_add_up_to_the_text(store, data, tmp_path, shape):
    documents = texts(30)
    merges = merges_across_words(documents[:20], 500, shape in BYTE_LEVEL)
    write(tmp_path, {"tokenizer.json": shaped(shape, merges)})
    tokenizer = {"load": str(tmp_path / "tokenizer.json"), "special_tokens": {"eos": SPECIAL}}
    built = build(store, write(data, {"a.jsonl": jsonl(documents)}), tokenizer=tokenizer)
    sizes, leading_space = built.open().token_bytes, shape in ("llama-2", "mistral")
    assert [sizes[ids].sum() for ids in built.documents()] == [
        len(text.encode()) + leading_space for text in documents
    ]


def test_a_chats_control_tokens_have_no_bytes(mixed):
    dataset = mixed.open()
    assert not dataset.token_bytes[mixed.manifest["sources"][1]["control_token_ids"]].any()
    assert dataset.token_bytes.shape == (dataset.vocab_size,)


def test_text_stays_text_in_a_notebook(store, data):
    text = "<script>alert(1)</script> $x$ &amp;"
    dataset = build(store, write(data, {"<img src=x>.jsonl": jsonl([text])})).open()
    tags, shown, parser = set(), [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.add(tag)
    parser.handle_data = shown.append
    parser.feed(dataset._repr_html_())
    assert tags == {"div", "p", "b", "br", "code", "table", "tr", "th", "td"}
    assert any(part.startswith(text) for part in shown)


def test_a_training_image_without_tokenizers_is_told_what_it_lacks(mixed):
    script = (
        "import sys; sys.modules['tokenizers'] = None; import tokenmill\n"
        "dataset = tokenmill.open_dataset(sys.argv[1])\n"
        "dataset.token_bytes, dataset._repr_html_(), dataset.stop_token_ids; "
        "list(dataset.mixture().loader(32, 8, long_chats='split'))\n"
        "dataset['train'].text(0)"
    )
    done = subprocess.run([sys.executable, "-c", script, mixed.folder], capture_output=True)
    assert b"line 4" in done.stderr
    assert b"UsageError" in done.stderr.splitlines()[-1]


def test_text_needs_only_tokenizers_beside_the_readers_packages(shared):
    script = "import sys; sys.modules.update(dict.fromkeys(['pyarrow', 'pydantic', 'numba']))\n"
    script += "import tokenmill; print(ascii(tokenmill.open_dataset(sys.argv[1])['train'].text(0)))"
    printed = subprocess.check_output([sys.executable, "-c", script, shared.folder], text=True)
    assert printed == f"{shared.texts()[0]!a}\n"
