"""datatrove's filters, given tokenmill's words and sentences, with our names for their reasons."""

import itertools
import re

from datatrove.data import Document
from datatrove.pipeline.filters.c4_filters import C4QualityFilter
from datatrove.pipeline.filters.fineweb_quality_filter import FineWebQualityFilter
from datatrove.pipeline.filters.gopher_quality_filter import GopherQualityFilter
from datatrove.pipeline.filters.gopher_repetition_filter import GopherRepetitionFilter
from datatrove.utils.word_tokenizers import WordTokenizer

from support.cleaning import words

FILTERS = {
    "gopher_repetition": GopherRepetitionFilter,
    "gopher_quality": GopherQualityFilter,
    "c4": C4QualityFilter,
    "fineweb_quality": FineWebQualityFilter,
}
RULES = {
    "dup_para_frac": "repeated_paragraphs",
    "dup_para_char_frac": "repeated_paragraph_text",
    "dup_line_frac": "repeated_lines",
    "dup_line_char_frac": "repeated_line_text",
    **{f"duplicated_{n}_n_grams": f"repeated_{n}_grams" for n in range(5, 11)},
    "gopher_short_doc": "too_few_words",
    "gopher_long_doc": "too_many_words",
    "gopher_below_avg_threshold": "short_words",
    "gopher_above_avg_threshold": "long_words",
    "gopher_too_many_hashes": "hashes",
    "gopher_too_many_ellipsis": "ellipses",
    "gopher_too_many_bullets": "bullet_lines",
    "gopher_too_many_end_ellipsis": "ellipsis_lines",
    "gopher_below_alpha_threshold": "few_letters",
    "gopher_enough_stop_words": "few_stop_words",
    "line_punct_ratio": "few_punctuated_lines",
    "short_line_ratio": "short_lines",
    "char_dup_ratio": "repeated_line_text",
    "list_ratio": "newlines",
}


class OurWords(WordTokenizer):
    def word_tokenize(self, text):
        return words(text)

    def span_tokenize(self, text):
        ends = [found.end() for found in re.finditer(r"""[.!?]["']?\s+(?=\S)""", text)]
        return list(itertools.pairwise([0, *ends, len(text)]))

    def sent_tokenize(self, text):
        return [text[start:stop] for start, stop in self.span_tokenize(text)]


def their_verdicts(name, documents, **settings):
    """Gives each document's reason, or else its new text."""
    theirs = FILTERS[name](language=OurWords(), **settings)
    for text in documents:
        verdict = theirs.filter(document := Document(text, "id"))
        if verdict is True:
            yield document.text if document.text.strip() else f"{name}:empty"
        else:
            yield f"{name}:{RULES.get(verdict[1], verdict[1])}"
