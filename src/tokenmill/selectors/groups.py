"""Divides a corpus's blocks into groups, each of which is one job's share of a pass over them."""

from collections.abc import Sequence

from tokenmill.selectors.verdicts import SelectedBlock

GROUP_DOCUMENTS = 1 << 21
GROUP_BLOCKS = 512
# Where every group sends something to every partition, requests grow with the square of this.
MOST_PARTITIONS = 1024


def block_groups(
    blocks: Sequence[SelectedBlock], most_groups: int | None = None, entries: int = 1
) -> list[slice]:
    """Returns groups of consecutive blocks. They are larger if there may be only so many.

    A job that holds several `entries` for each document gets fewer documents.
    """
    sizes = [max(entries * found.block.count, GROUP_DOCUMENTS // GROUP_BLOCKS) for found in blocks]
    limit = max(GROUP_DOCUMENTS, sum(sizes) // most_groups + 1 if most_groups else 0)
    groups, start, total = [], 0, 0
    for number, size in enumerate(sizes, 1):
        total += size
        if total >= limit or number == len(blocks):
            groups.append(slice(start, number))
            start, total = number, 0
    return groups
