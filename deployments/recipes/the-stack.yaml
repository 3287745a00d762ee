# A small code model: 12 MB of Python, with no framing.
name: the-stack
sources:
  - name: python
    hub: {dataset: bigcode/the-stack-smol-xs, files: data/python/data.json}
    text_field: content
    max_bytes: 12000000
tokenizer:
  train: {vocab_size: 4096, min_frequency: 2, normalizer: nfkc}
  special_tokens: {pad: "[PAD]", unk: "[UNK]", bos: "[BOS]", eos: "[EOS]"}
holdout: {validation: 0.1}
framing: none
