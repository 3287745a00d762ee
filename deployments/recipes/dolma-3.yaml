# Dolma 3's web text: three rounds of dedup, buckets by topic and quality, and a curve over them.
# It needs the extras web and language, and your blocklists. docs/published.md says where it differs.
name: dolma-3
sources:
  - name: crawl
    url_list: https://data.commoncrawl.org/crawl-data/CC-MAIN-2024-10/warc.paths.gz
    base_url: https://data.commoncrawl.org
    pdf: false
    id_field: url
    attributes: [date]
    max_bytes: 1GB
    steps:
      - block_urls:
          domains: blocklists/domains.txt
          words: blocklists/words.txt
          soft_words: blocklists/soft_words.txt
          substrings: blocklists/substrings.txt
      - gopher_quality
      - gopher_repetition
      - language: {keep: [en], min_score: 0.65}
      - replace: {pattern: '\n{3,}', with: "\n\n"}
      - clean_lines
    buckets: {topic: values, quality: 20}
dedup: {near: 0.8, keep: {highest: date}, passages: 500}
steps:
  - classify:
      model: https://huggingface.co/allenai/dolma3-fasttext-weborganizer-topic-classifier/resolve/main/model.bin
      as: topic
  - classify:
      model: https://huggingface.co/allenai/dolma3-fasttext-quality-classifier/resolve/main/model.bin
      label: "1"
      as: quality
tokenizer: {load: allenai/dolma2-tokenizer}
mixture:
  tokens: 200M
  weights: {crawl: 1}
  repeat:
    crawl: {quality: [0, 0, 0, 0, 0, 0, 0, 0, 1, 1, 1, 1, 1, 2, 2, 2, 3, 4, 5, 7]}
