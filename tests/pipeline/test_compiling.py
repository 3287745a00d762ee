"""What is compiled ahead is what a build then needs."""

from support.building import build
from support.corpora import jsonl, texts, write
from tokenmill.corpus.store import Store
from tokenmill.pipeline import compiling
from tokenmill.steps.dedup import minhash
from tokenmill.tokenizer.training import count, merge


def test_a_build_compiles_none_of_those_kernels_again(store, data, monkeypatch, tmp_path):
    modules = compiling._COUNT, compiling._MERGE, compiling._MINHASH
    for module in modules:
        compiling.CompileJob(module).run(Store(""))
    kernels = count.word_bounds, count._insert_words, merge._learn, minhash._signatures
    before = [list(kernel.signatures) for kernel in kernels]
    build(store, write(data, {"a.jsonl": jsonl(texts(50))}), dedup={"near": 0.8})
    assert all(before) and before == [kernel.signatures for kernel in kernels]
    assert all(map(compiling._is_compiled, modules))
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "empty"))
    assert not any(map(compiling._is_compiled, modules))
