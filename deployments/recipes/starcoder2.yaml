# StarCoder2's source code: a repository is one document, with fill-in-the-middle in its files.
# Point path at Parquet files with The Stack's columns. For a folder of clones, set `format: code`,
# use {repository} and {path}, and remove text_field, attributes and keep.
# docs/published.md says where it differs.
name: starcoder2
sources:
  - name: code
    path: the-stack/**/*.parquet
    text_field: content
    attributes: [{field: max_stars_count, as: stars}]
    steps:
      - code_quality
      - redact: [email, ip, secrets]
      - fim: {rate: 0.25}
    group:
      by: max_stars_repo_name
      prefix: "<repo_name>{max_stars_repo_name}"
      header: "<file_sep>{max_stars_repo_path}\n"
      shuffle: true
dedup: {near: 0.7, keep: {highest: stars}}
tokenizer: {load: bigcode/starcoder2-3b}
