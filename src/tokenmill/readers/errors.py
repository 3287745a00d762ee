"""The error for a file that cannot be read to its end."""


class UnreadableFile(Exception):
    """Stops the build, whatever `max_bad_records` allows. The caller adds the file's name.

    `suggestion` has the source's settings that would very likely read the file. A build never
    applies them. `tokenmill init` writes them into its recipe, marked as a guess.
    """

    def __init__(
        self, cause: str, line: int | None = None, suggestion: dict[str, object] | None = None
    ) -> None:
        super().__init__(cause)
        self.line, self.suggestion = line, suggestion or {}


def damaged_file(kind: str, detail: object) -> UnreadableFile:
    cause = str(detail).strip().rstrip(".")
    return UnreadableFile(f"this {kind} file is cut off or damaged ({cause}). Get it again.")
