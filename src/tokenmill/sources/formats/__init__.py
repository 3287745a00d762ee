"""A reader for each file format. None of them guesses: each follows a `ReadSpec`."""

from tokenmill.sources.formats import csv, html, json, pdf, text, warc, wikiextractor
from tokenmill.sources.formats.reader import Reader
from tokenmill.sources.formats.tables import ArrowReader, ParquetReader
from tokenmill.sources.formats.text import CodeReader

# The keys are the values that a source's `format` takes.
READERS: dict[str, Reader] = {
    "parquet": ParquetReader(),
    "arrow": ArrowReader(),
    "json": json.JsonReader(),
    "csv": csv.CsvReader(),
    "text": text.TextReader(),
    "code": CodeReader(),
    "wikiextractor": wikiextractor.WikiExtractorReader(),
    "warc": warc.WarcReader(),
    "html": html.HtmlReader(),
    "pdf": pdf.PdfReader(),
}
