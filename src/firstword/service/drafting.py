"""Opens a model together with whatever drafts for it."""

from dataclasses import replace
from functools import partial

from firstword.checkpoint.checkpoint import Checkpoint
from firstword.checkpoint.locate import locate
from firstword.config import EngineOptions, KVMemory
from firstword.graph.caches import State
from firstword.graph.tracer import trace
from firstword.models import build_model, text_settings
from firstword.service.model import OpenModel, Rewrite, open_model
from firstword.speculation.draft_model import ModelDrafter
from firstword.speculation.drafter import Drafter
from firstword.speculation.lookup import LookupDrafter
from firstword.worker.model_files import require_generator
from firstword.worker.resources import resources

_DRAFT_POOL_SHARE = 8  # a draft model gets one part in this many of the memory or --kv-memory
_LEAST_DRAFT_POOL_BYTES = 16 << 20
_STATES_PER_SEQUENCE = 2  # one before the draft tokens, and one after them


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

    own = replace(
        options.in_one_process(),
        weights=options.draft_weights,
        kv_cache="f16",
        max_context=None,
        chat_template=None,
        lora=None,
        revision="main",
    )
    files = locate(options.draft, own, refresh)
    own = replace(own, kv_memory=_draft_pool(files, options))
    drafts = [open_model(options.draft, own, checkpoint=files) for _ in range(options.replicas)]
    target = open_target(draft=drafts[0])
    sizes = drafts[0].prompts.vocab_size, target.prompts.vocab_size
    return target, [ModelDrafter(draft.runner, draft.setup.max_context, sizes) for draft in drafts]


def _draft_pool(draft: Checkpoint, options: EngineOptions) -> KVMemory:
    """Returns the size of each replica's draft pool, given the target's options.

    Recurrent states are large, so those of one sequence come on top of the draft model's share.
    """
    if options.kv_memory and options.kv_memory.in_tokens:
        return options.kv_memory
    device = resources().device(options)
    whole = options.kv_memory.amount if options.kv_memory else device.free_bytes()
    share = max(whole // _DRAFT_POOL_SHARE // options.replicas, _LEAST_DRAFT_POOL_BYTES)
    require_generator(draft)
    graph = trace(build_model(text_settings(draft.config(), draft.name)).forward)
    states = [cache for cache in graph.caches if isinstance(cache, State)]
    state_bytes = device.block_bytes(states) if states else 0
    return KVMemory(share + _STATES_PER_SEQUENCE * state_bytes, in_tokens=False)
