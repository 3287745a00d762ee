# FineWeb, from Common Crawl to tokens. Give each further crawl a source of its own.
# It needs the extras web and language, and your blocklists. docs/published.md says where it differs.
name: fineweb
sources:
  - name: crawl
    url_list: https://data.commoncrawl.org/crawl-data/CC-MAIN-2024-10/warc.paths.gz
    base_url: https://data.commoncrawl.org
    html: article
    pdf: false
    id_field: url
    max_bytes: 1GB
    steps:
      - block_urls:
          domains: blocklists/domains.txt
          urls: blocklists/urls.txt
          words: blocklists/words.txt
          soft_words: blocklists/soft_words.txt
          substrings: blocklists/substrings.txt
      - language: {keep: [en], min_score: 0.65, max_characters: null}
      - gopher_repetition
      - gopher_quality
      - c4: {require_final_punctuation: false}
      - fineweb_quality
dedup: {near: 0.75, within: source}
steps:
  - redact: [email, ip]
tokenizer: {load: openai-community/gpt2}
