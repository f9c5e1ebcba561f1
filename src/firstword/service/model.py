"""Opens a model: its tokenizer, template, defaults and runners."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from firstword.checkpoint.checkpoint import Checkpoint
from firstword.config import EngineOptions
from firstword.devices.device import Runner
from firstword.errors import OptionError
from firstword.files import read_text
from firstword.graph.graph import Graph
from firstword.hardware import format_bytes
from firstword.scheduling.caches import GroupGrant
from firstword.service.defaults import Defaults
from firstword.service.vision import Vision
from firstword.text.prompts import PromptBuilder
from firstword.text.template import ChatTemplate, warm_up
from firstword.text.turn_ends import TurnEnds, find_turn_ends
from firstword.worker.adapters import Adapters
from firstword.worker.building import Setup, build_runner
from firstword.worker.model_files import ModelFiles, read_model

if TYPE_CHECKING:
    from firstword.parallel.cluster import Cluster

log = logging.getLogger("firstword")

Rewrite = Callable[[Graph], Graph]
_NO_TOWER = "this model reads only text. Use one that has a vision tower, such as SmolVLM."
_NO_PROJECTOR = f"{_NO_TOWER} A GGUF file needs its mmproj file beside it."


@dataclass(frozen=True, kw_only=True)
class OpenModel:
    name: str
    prompts: PromptBuilder
    vision: Vision | None
    defaults: Defaults
    runners: list[Runner]  # one for each replica
    setup: Setup
    grant: GroupGrant | None  # its pools ask this before they grow
    cluster: "Cluster | None"
    kept_on_disk: bool  # its packed weights could be written to the cache
    checkpoint: Checkpoint
    adapters: dict[str, str]  # the digest of each LoRA adapter by its name, in a step's order

    @property
    def runner(self) -> Runner:
        return self.runners[0]


def open_model(
    name: str,
    options: EngineOptions,
    refresh: bool = False,
    *,
    draft: OpenModel | None = None,
    rewrite: Rewrite | None = None,
    checkpoint: Checkpoint | None = None,
    default_adapter: str | None = None,
) -> OpenModel:
    """Reads a model's files, and builds its runner or starts its ranks.

    `draft` must share the model's tokenizer. `rewrite` changes the graph of a local runner. The
    chat template of a `default_adapter`, if it has one, takes the place of the model's.
    """
    warm_up()
    began, files = time.perf_counter(), read_model(name, options, refresh, checkpoint)
    tokenizer, vocab_size = files.tokenizer, files.decoder.vocab_size
    if draft and not tokenizer.has_the_tokens_of(draft.prompts.tokenizer):
        raise OptionError(
            f"The draft model {draft.name} has another tokenizer than {name}. "
            "Choose a smaller model of the same family, or --draft lookup."
        )
    adapters = Adapters(files, options, refresh)
    adapters.warn_of_doubts()
    template = _choose_template(files, adapters, default_adapter, options)
    defaults = Defaults.read(
        files.config,
        files.generation_config,
        tokenizer_eos=tokenizer.id_of("eos_token"),
        turn_ends=find_turn_ends(template, tokenizer) if template else TurnEnds(),
        vocab_size=vocab_size,
    )

    weights, rewrite = files.weights(options), rewrite or (lambda graph: graph)
    if options.is_parallel:
        cluster, runners = _start_ranks(name, weights.graph, options, refresh)
        setup, grant, kept_on_disk = cluster.setup, None, cluster.job.reports[0]["kept_on_disk"]
        where = f"{cluster.layout.size} ranks of {setup.device}"
    else:
        built = build_runner(weights, options, lambda graph: rewrite(adapters.added_to(graph)))
        cluster, runners, where = None, [built.runner], built.setup.device
        setup, grant, kept_on_disk = built.setup, built.grant, weights.store.all_kept
    log.info(
        "%s: %s weights (%s), %s KV, context %d, %s, ready in %.1f s",
        *(name, setup.weight_format, format_bytes(setup.weight_bytes), options.kv_cache),
        *(setup.max_context, where, time.perf_counter() - began),
    )
    vision = Vision(files, options, weights.graph.image_rows) if files.tower else None
    why_not = _NO_PROJECTOR if files.checkpoint.is_gguf else _NO_TOWER
    return OpenModel(
        name=name,
        prompts=PromptBuilder(tokenizer, template, vocab_size, setup.max_context, vision, why_not),
        vision=vision,
        defaults=defaults,
        runners=runners,
        setup=setup,
        grant=grant,
        cluster=cluster,
        kept_on_disk=kept_on_disk,
        checkpoint=files.checkpoint,
        adapters=adapters.digests(),
    )


def _choose_template(
    files: ModelFiles, adapters: Adapters, default_adapter: str | None, options: EngineOptions
) -> ChatTemplate | None:
    if path := options.chat_template:
        return ChatTemplate(read_text(path, OptionError), str(path))
    texts = adapters.chat_templates()
    chosen, origin = files.chat_template, files.checkpoint.name
    if default_adapter and texts[default_adapter]:
        chosen, origin = texts[default_adapter], default_adapter
    for name, text in texts.items():
        if text and text.strip() != (chosen or "").strip():
            log.warning(
                "The adapter %s has a chat template of its own, which is not used. Give it as "
                "--chat-template, or give the adapter as a model.",
                name,
            )
    return None if chosen is None else ChatTemplate(chosen, origin)


def _start_ranks(
    name: str, graph: Graph, options: EngineOptions, refresh: bool
) -> tuple["Cluster", list[Runner]]:
    from firstword.parallel.cluster import Cluster
    from firstword.parallel.layout import RankLayout
    from firstword.parallel.remote import remote_runners
    from firstword.parallel.share import check_layout

    check_layout(graph, RankLayout.of(options))
    cluster = Cluster(name, options, refresh)
    return cluster, remote_runners(cluster)
