# A toy model on your own JSON Lines files. Point path at them.
name: tiny-lm
sources:
  - name: text
    path: data/*.jsonl
    text_field: text
tokenizer:
  train: {vocab_size: 512, min_frequency: 2}
  special_tokens: {pad: "<pad>", unk: "<unk>", bos: "<bos>", eos: "<eos>"}
  model_max_length: 128
framing: eos
