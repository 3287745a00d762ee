# DCLM-Baseline: RefinedWeb's rules, no repeated passages, and the best tenth by a classifier.
# It needs the extras web and language, and your blocklists. docs/published.md says where it differs.
name: dclm
sources:
  - name: crawl
    url_list: https://data.commoncrawl.org/crawl-data/CC-MAIN-2024-10/warc.paths.gz
    base_url: https://data.commoncrawl.org
    pdf: false
    id_field: url
    max_bytes: 1GB
    steps:
      - block_urls:
          domains: blocklists/domains.txt
          words: blocklists/words.txt
          soft_words: blocklists/soft_words.txt
          substrings: blocklists/substrings.txt
      - replace: {pattern: '\n{3,}', with: "\n\n"}
      - language: {keep: [en], min_score: 0.65}
      - gopher_quality
      - gopher_repetition
      - clean_lines
dedup: {near: 0.8, passages: 100}
steps:
  - classify:
      model: https://huggingface.co/mlfoundations/fasttext-oh-eli5/resolve/main/openhermes_reddit_eli5_vs_rw_v2_bigram_200k_train.bin
      label: hq
      as: quality
      min_score: 0.018112
tokenizer: {load: EleutherAI/gpt-neox-20b}
