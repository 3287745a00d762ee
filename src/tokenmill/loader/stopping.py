"""Finds the tokens at which a model that was trained on a dataset should stop."""

import numpy as np

from tokenmill.loader.files import VersionFiles
from tokenmill.loader.stream import TokenStream

_SAMPLED_CHATS = 64


def stop_token_ids(files: VersionFiles) -> list[int]:
    manifest = files.manifest
    found = manifest.stop_token_ids
    in_train = {shard.source for shard in manifest.splits["train"].shards}
    for source in manifest.sources:
        if source.framing and not source.stop_token_ids and source.name in in_train:
            found += _ends_of_chats(
                TokenStream(files, "train", source.name), source.control_token_ids
            )
    return list(dict.fromkeys(found))


def _ends_of_chats(stream: TokenStream, controls: list[int]) -> list[int]:
    """Reads them off some chats, for a version that was published without them."""
    ends = []
    for number in range(min(_SAMPLED_CHATS, stream.document_starts[-1])):
        span = stream.document_span(number)
        trained = stream.tokens(*span)[stream.mask(*span)]
        # Without a mask, a line break may follow the token.
        last = trained[-1 if stream.has_masks else -2 :]
        ends += last[np.isin(last, controls)][-1:].tolist()
    return sorted(ends)
