name: loaded
sources: [pages.jsonl]
tokenizer: {load: tokenizer}
holdout: {validation: 20%}
