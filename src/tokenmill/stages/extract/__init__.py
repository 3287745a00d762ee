"""extract: parses raw files into blocks of documents."""

from tokenmill.stages.extract.corpus import Corpus, Part, SourceText, extract

__all__ = ["Corpus", "Part", "SourceText", "extract"]
