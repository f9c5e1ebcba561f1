"""Opens a model together with whatever drafts for it."""

from dataclasses import replace
from functools import partial

from firstword.checkpoint.checkpoint import Checkpoint
from firstword.config import EngineOptions, KVMemory
from firstword.service.model import OpenModel, Rewrite, open_model
from firstword.speculation.draft_model import ModelDrafter
from firstword.speculation.drafter import Drafter
from firstword.speculation.lookup import LookupDrafter
from firstword.worker.memory import PoolTooSmallError
from firstword.worker.resources import resources

_DRAFT_POOL_SHARE = 8  # a draft model gets one part in this many of the memory or --kv-memory
_LEAST_DRAFT_TOKENS = 1024


def open_with_drafters(
    name: str,
    options: EngineOptions,
    refresh: bool = False,
    rewrite: Rewrite | None = None,
    checkpoint: Checkpoint | None = None,
    default_adapter: str | None = None,
) -> tuple[OpenModel, list[Drafter]]:
    """Gives a drafter for each replica that decodes, or none if speculation is off."""
    open_target = partial(
        open_model,
        name,
        options,
        refresh,
        rewrite=rewrite,
        checkpoint=checkpoint,
        default_adapter=default_adapter,
    )
    if options.draft == "off":
        return open_target(), []
    if options.draft == "lookup":
        return open_target(), [LookupDrafter() for _ in range(options.replicas)]

    pool = options.kv_memory or KVMemory(resources().device(options).free_bytes(), in_tokens=False)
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
        lora=None,
        revision="main",
    )
    try:
        drafts = [open_model(options.draft, own, refresh) for _ in range(options.replicas)]
    except PoolTooSmallError:  # recurrent states are large, and a draft needs two for one sequence
        own = replace(own, kv_memory=KVMemory(_LEAST_DRAFT_TOKENS, in_tokens=True))
        drafts = [open_model(options.draft, own, refresh) for _ in range(options.replicas)]
    target = open_target(draft=drafts[0])
    sizes = drafts[0].prompts.vocab_size, target.prompts.vocab_size
    return target, [ModelDrafter(draft.runner, draft.setup.max_context, sizes) for draft in drafts]
