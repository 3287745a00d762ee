# FineWeb-Edu's sample of ten billion tokens, encoded with GPT-2's tokenizer.
name: fineweb-edu
sources:
  - name: fineweb-edu
    hub: {dataset: HuggingFaceFW/fineweb-edu, config: sample-10BT}
tokenizer:
  load: openai-community/gpt2
  expect: {special_token_ids: {eos: 50256}}
holdout: {validation: 0.001}
framing: eos
