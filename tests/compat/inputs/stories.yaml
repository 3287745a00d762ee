name: stories
sources:
  - {name: web, path: [stories/first.jsonl, stories/more.jsonl]}
  - {name: notes, path: notes.txt, documents: line, split: train}
tokenizer:
  train: {vocab_size: 300}
holdout: {validation: 0.2}
dedup: true
decontaminate:
  sources: [{name: questions, path: questions.jsonl, text_field: question}]
  words: 5
