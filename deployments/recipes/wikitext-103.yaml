# WikiText-103 with its own splits. Each row is a document, and empty rows are dropped.
name: wikitext-103
sources:
  - name: wikitext
    hub: {dataset: Salesforce/wikitext, config: wikitext-103-raw-v1}
    strip: true
    # For whole articles instead:
    # join: {separator: "", start: "^ = [^=].* = \n"}
tokenizer:
  train: {vocab_size: 32000, min_frequency: 2}
  special_tokens: {pad: "<pad>", bos: "<bos>", eos: "<eos>", unk: "<unk>"}
framing: bos+eos
