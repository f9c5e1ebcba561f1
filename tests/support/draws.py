"""Random settings for the sampling stage."""

import numpy as np

from firstword.step import Draw, LogitEdits
from support.checkpoints import VOCAB

NO_IDS, NO_FLOATS, NO_MASK = np.int32([]), np.float32([]), np.uint8([])
NO_EDITS = LogitEdits(NO_IDS, NO_FLOATS, NO_IDS, NO_FLOATS, 1.0, 0.0, 0.0, NO_MASK, NO_IDS, NO_IDS)


def random_edits(rng, raw):
    """The ids are among the likeliest, so that an edit which is left out changes the token."""
    likeliest = np.argsort(-raw)[:12].astype(np.int32)

    def some_ids():
        return rng.permutation(likeliest)[: rng.choice([0, 1, 5])]

    bias_ids, seen_ids, banned_ids, end_ids = (some_ids() for _ in range(4))
    bits = 8 * (-(-len(raw) // 8) + rng.integers(4))
    allowed = rng.random(bits) < rng.choice([0.05, 0.5, 0.98])
    if rng.random() < 0.25:  # a grammar that can only end
        allowed[: len(raw)] = False
        allowed[end_ids] = True
    return LogitEdits(
        bias_ids=bias_ids,
        biases=rng.normal(0, 3, len(bias_ids)).astype(np.float32),
        seen_ids=seen_ids,
        seen_counts=rng.integers(0, 4, len(seen_ids)).astype(np.float32),
        repetition_penalty=rng.uniform(0.5, 2),
        frequency_penalty=rng.uniform(-2, 2),
        presence_penalty=rng.uniform(-2, 2),
        mask=np.packbits(allowed, bitorder="little") if rng.random() < 0.6 else NO_MASK,
        banned_ids=banned_ids,
        early_end_ids=end_ids,
    )


def random_draw(rng, raw):
    vocab_size = [None, None, 7, 64, 295, VOCAB + 19][rng.integers(6)]
    return Draw(
        temperature=float(rng.choice([0, 0.4, 1])),
        top_k=int(rng.choice([0, 0, 5])),
        top_p=float(rng.choice([1, 0.8])),
        min_p=float(rng.choice([0, 0.1])),
        key=int(rng.integers(2**64, dtype=np.uint64)),
        top_logprobs=[None, 0, 3][rng.integers(3)],
        vocab_size=vocab_size,
        edits=random_edits(rng, raw[:vocab_size]) if rng.random() < 0.9 else None,
    )
