"""The steps that a source lists under `steps`. Each filters or changes documents."""

from tokenmill.cleaning import c4, code, fim, fineweb, gopher, models, patterns, python, redact
from tokenmill.cleaning.step import CleaningStep

# Each one's `name` is its key in that list.
CLEANING_STEPS: tuple[type[CleaningStep], ...] = (
    models.Language,
    gopher.GopherRepetition,
    gopher.GopherQuality,
    c4.C4,
    fineweb.FineWebQuality,
    code.CodeQuality,
    models.Classify,
    patterns.DropMatching,
    patterns.Replace,
    redact.Redact,
    python.Python,
    fim.Fim,
)
