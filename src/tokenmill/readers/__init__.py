"""A reader for each file format. None of them guesses: each follows a `ReadSpec`."""

from tokenmill.readers import arrow, code, csv, html, json, parquet, text, warc, wikiextractor
from tokenmill.readers.reader import Reader

# The keys are the values that a source's `format` takes.
READERS: dict[str, Reader] = {
    "parquet": parquet.ParquetReader(),
    "arrow": arrow.ArrowReader(),
    "json": json.JsonReader(),
    "csv": csv.CsvReader(),
    "text": text.TextReader(),
    "code": code.CodeReader(),
    "wikiextractor": wikiextractor.WikiExtractorReader(),
    "warc": warc.WarcReader(),
    "html": html.HtmlReader(),
}
