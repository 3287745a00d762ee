name: mill
sources:
  - name: pages
    path: pages.jsonl
    id_field: url
    where: [{field: lang, value: en}]
    steps:
      - gopher_quality: {min_words: 10, min_stop_words: 1}
      - replace: {pattern: " ADVERT", with: ""}
      - redact
  - name: chats
    path: chats.jsonl
    chat: true
tokenizer:
  train: {vocab_size: 340, split_digits: true}
holdout: {}
dedup: {near: 0.8}
shard_size: 4kB
mixture:
  - {tokens: 2k, weights: {pages: 1}}
  - {tokens: 2k, weights: {pages: 1, chats: 1}}
