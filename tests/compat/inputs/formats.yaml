name: formats
sources:
  - name: records
    path: records
    where: [{field: language, value: en}]
    strip: true
    min_length: 8
    max_length: 100
  - {name: letter, path: letter.txt, documents: file, encoding: cp1252}
  - {name: lines, path: lines.txt, documents: line, max_bytes: 40}
  - {name: paragraphs, path: paragraphs.txt, documents: paragraph}
  - {name: tales, path: tales.txt, documents: {separator: "<|endoftext|>"}, split: test}
  - {name: code, path: code, format: code}
  - {name: chat, path: chat.jsonl, text_field: turn.said, join: {by: thread, separator: " / "}}
  - {name: wiki, path: wiki.jsonl, join: {start: "^= "}, max_bytes: 70}
tokenizer:
  load: tokenizer.json
  special_tokens: {pad: "<pad>"}
  model_max_length: 512
framing: bos+eos
max_bad_records: 2
