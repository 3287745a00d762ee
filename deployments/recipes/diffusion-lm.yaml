# A masked diffusion model on your own text, one document on each line. Point path at it.
name: diffusion-lm
sources:
  - name: text
    path: data/*.txt
    documents: line
tokenizer:
  train: {vocab_size: 32768, min_frequency: 10, max_token_length: 64, normalizer: nfc}
  # The default roles take ids 0 to 4: pad, unk, bos, eos and mask. These follow.
  extra_special_tokens: ["<|im_start|>", "<|im_end|>"]
framing: eos
