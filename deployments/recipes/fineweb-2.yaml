# FineWeb-2: each language has its own thresholds, and a document is repeated by its copies.
# It needs the extras web and language, your blocklists, and a clone of
# github.com/huggingface/fineweb-2 beside this file. docs/published.md says where it differs.
name: fineweb-2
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
      - language:
          model: https://huggingface.co/cis-lmu/glotlid/resolve/main/model_v3.bin
          keep: [ces_Latn, cmn_Hani, por_Latn, tha_Thai]  # or null, for all that have a config
          config: fineweb-2/configs
    buckets: {copies: [2, 3, 5, 100, 1000]}
dedup: {near: 0.75, within: language}
steps:
  - gopher_repetition: {config: fineweb-2/configs}
  - fineweb_quality: {config: fineweb-2/configs}
  - gopher_quality: {config: fineweb-2/configs}
  - fix_mojibake
  - redact: [email, ip]
tokenizer: {train: {vocab_size: 128000}}
mixture:
  tokens: 500M
  weights: {crawl: 1}
  repeat: {crawl: {copies: [1, 2, 3, 5, 8, 1]}}
