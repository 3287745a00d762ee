# Common Crawl to tokens, in the order of FineWeb's pipeline. docs/cleaning.md says where it differs.
# It needs the extras web and language.
name: fineweb
sources:
  - name: crawl
    url_list: https://data.commoncrawl.org/crawl-data/CC-MAIN-2024-10/warc.paths.gz
    base_url: https://data.commoncrawl.org
    html: trafilatura
    id_field: url
    max_bytes: 1GB
    steps:
      - language: {keep: [en], min_score: 0.65}
      - gopher_repetition
      - gopher_quality
      - c4: {require_final_punctuation: false}
      - fineweb_quality
      - redact: [email, ip]
tokenizer: {load: openai-community/gpt2}
dedup: {near: 0.75}
