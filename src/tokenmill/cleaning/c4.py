"""The rules of C4 (Raffel et al., 2020), as datatrove applies them."""

from tokenmill.cleaning.rules import CountLimit, Rule, first_broken, noting_other_language
from tokenmill.cleaning.step import CleaningStep, Judgement, StepFile
from tokenmill.documents.batch import DocumentBatch


class C4(CleaningStep):
    """Removes the lines that are not sentences, and drops documents in which few are left."""

    name = "c4"
    meaning = "The document has code or filler, or few sentences once its other lines are gone."
    revision = 2

    min_sentences: CountLimit = 5
    """How many sentences must be left."""
    min_words_in_line: CountLimit = 3
    """A line with fewer words is removed."""
    max_word_length: CountLimit = 1000
    """A line with a longer word is removed."""
    require_final_punctuation: bool = True
    """Remove a line that does not end as a sentence does."""
    remove_citations: bool = True
    """Remove marks such as [1] and [citation needed]."""
    remove_javascript_lines: bool = True
    """Remove a line that mentions JavaScript."""
    remove_policy_lines: bool = True
    """Remove a line about cookies, privacy or terms of use."""
    drop_lorem_ipsum: bool = True
    """Drop a document that has "lorem ipsum"."""
    drop_curly_brackets: bool = True
    """Drop a document that has a curly bracket."""

    def judge(self, batch: DocumentBatch, file: StepFile | None) -> Judgement:
        from tokenmill.cleaning.measures.c4 import LineRules, clean_lines

        settings = self.model_dump(exclude={"min_sentences"})
        settings = {key: -1 if value is None else value for key, value in settings.items()}
        texts, sentences, found = clean_lines(batch.texts, LineRules(**settings))
        few = Rule.of(self, "too_few_sentences", "min_sentences", "number of sentences", sentences)
        drops, _, _, explain = first_broken([few])
        judgement = Judgement(
            dict(drops) | found, texts, explain=lambda row: "" if row in found else explain(row)
        )
        unsuited = (
            [few.name] if few.is_default and "min_words_in_line" not in self.settings() else []
        )
        return noting_other_language(self.name, judgement, batch.texts, unsuited)
