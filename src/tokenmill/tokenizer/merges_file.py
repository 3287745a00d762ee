"""Makes a tokenizer.json of a vocab.json and a merges.txt."""

import json
from collections.abc import Mapping

import tokenizers

from tokenmill.errors import InputError
from tokenmill.tokenizer.classes import TokenizerClass
from tokenmill.tokenizer.files import CONFIG, FILE, MERGES, VOCABULARY
from tokenmill.tokenizer.side_files import damaged_file_error, read_object


def file_from_merges(
    files: Mapping[str, bytes], chosen: TokenizerClass | None, where: str
) -> bytes:
    """Joins the two files with the class's way of splitting text, of which they say nothing."""
    if chosen is None or not any(part["type"] == "ByteLevel" for part in chosen.splitters):
        raise InputError(
            f"{where} has {VOCABULARY} and {MERGES}, which do not say how text is split into "
            f"words. Name a byte-level class in a {CONFIG} beside them, as in "
            f'{{"tokenizer_class": "GPT2Tokenizer"}}, and leave ignore_class off, or give a {FILE}.'
        )
    vocabulary = read_object(files, VOCABULARY, where)
    splitters = [part | {"trim_offsets": True} for part in chosen.splitters]
    sequence = {"type": "Sequence", "pretokenizers": splitters}
    try:
        lines = files[MERGES].decode().replace("\r\n", "\n").removesuffix("\n").split("\n")
        merges = [line.split(" ") for line in lines if line and not line.startswith("#version")]
        content = {
            "model": {"type": "BPE", "vocab": vocabulary, "merges": merges},
            "normalizer": chosen.normalizers[0] if chosen.normalizers else None,
            "pre_tokenizer": splitters[0] if len(splitters) == 1 else sequence,
        }
        return str(tokenizers.Tokenizer.from_str(json.dumps(content)).to_str(pretty=True)).encode()
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # A Rust panic is not an Exception.
        raise damaged_file_error(f"{VOCABULARY} or {MERGES}", where, error) from None
