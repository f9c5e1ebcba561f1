"""Opens a model together with whatever drafts for it."""

import logging
from dataclasses import replace

from firstword import hardware
from firstword.config import EngineOptions, KVMemory
from firstword.service.model import OpenModel, is_recurrent, open_model
from firstword.speculation.drafter import Drafter
from firstword.speculation.lookup import LookupDrafter
from firstword.speculation.model import ModelDrafter

log = logging.getLogger("firstword")

_DRAFT_POOL_SHARE = 8  # one part in this many, of the memory or of --kv-memory
_NO_GUESSES = "Speculation is off: %s has recurrent state, which cannot take back a wrong guess."


def open_with_drafters(
    name: str, options: EngineOptions, refresh: bool = False
) -> tuple[OpenModel, list[Drafter]]:
    """One for each replica that decodes, or none."""
    if options.draft in ("off", "lookup"):
        model = open_model(name, options, refresh)
        if options.draft == "off":
            return model, []
        if model.setup.pools.slots:
            log.info(_NO_GUESSES, name)
            return model, []
        return model, [LookupDrafter() for _ in range(options.replicas)]
    for each, settings in ((name, options), (options.draft, replace(options, revision="main"))):
        if is_recurrent(each, settings, refresh):
            log.warning(_NO_GUESSES, each)
            return open_model(name, options, refresh), []

    pool = options.kv_memory or KVMemory(hardware.available_bytes(), in_tokens=False)
    if not pool.in_tokens:
        pool = KVMemory(
            max(pool.amount // _DRAFT_POOL_SHARE // options.replicas, 16 << 20), in_tokens=False
        )
    own = replace(
        options.in_one_process(),
        weights=options.draft_weights,
        kv_cache="f16",
        kv_memory=pool,
        max_context=None,
        chat_template=None,
        revision="main",
    )
    smalls = [open_model(options.draft, own, refresh) for _ in range(options.replicas)]
    target = open_model(name, options, refresh, draft=smalls[0])
    sizes = smalls[0].encoder.vocab_size, target.encoder.vocab_size
    return target, [
        ModelDrafter(small.worker, small.setup.pools.plain_blocks, small.setup.max_context, sizes)
        for small in smalls
    ]
