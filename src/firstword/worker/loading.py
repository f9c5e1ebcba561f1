"""From a model's files to a worker."""

import hashlib
from dataclasses import dataclass
from typing import Any

from firstword import hardware
from firstword.checkpoint.checkpoint import Checkpoint
from firstword.config import EngineOptions
from firstword.models.decoder import Decoder
from firstword.ops.compression import compressed, needs_statistics
from firstword.ops.interface import Forward
from firstword.ops.packed import Weights
from firstword.ops.pages import allocate, block_bytes
from firstword.ops.program import Program, scratch_bytes
from firstword.ops.tracer import Trace, trace
from firstword.step import BLOCK_TOKENS, Pools
from firstword.worker.memory import Appetite, require_room, size_pools
from firstword.worker.weights import Encode, WeightLoader
from firstword.worker.work import StepWork
from firstword.worker.worker import Backend, ReferenceBackend, Worker


@dataclass(frozen=True)
class Setup:
    """What was decided while loading."""

    weight_format: str
    weight_bytes: int
    parameters: int
    step: StepWork
    kv_bytes_per_token: int
    pools: Pools
    appetite: Appetite
    max_context: int
    threads: int
    fingerprint: str
    kept_on_disk: bool
    promised_bytes: int  # counted as free by the system, but needed

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> "Setup":
        kinds = {"step": StepWork, "pools": Pools, "appetite": Appetite}
        return cls(**fields | {name: kind(**fields[name]) for name, kind in kinds.items()})


def load_worker(
    checkpoint: Checkpoint, model: Decoder, options: EngineOptions, encode: Encode, promised: int
) -> tuple[Worker, Setup]:
    """`promised` bytes of the free memory belong to another model."""
    loader = WeightLoader(checkpoint, model, options, encode)
    traced = trace(compressed(model.forward, options.kv_cache, {}))
    left = hardware.available_bytes() - promised - scratch_bytes(traced)
    if options.backend == "reference":
        left -= 4 * traced.parameters
    # The first check comes before the download.
    require_room(checkpoint.name, loader.least_bytes(), left, options.weights)
    require_room(checkpoint.name, loader.packed_bytes, left, options.weights)
    appetite = Appetite.of(traced)
    pools, max_context = size_pools(
        checkpoint.name, options, model.max_context, appetite, left - loader.packed_bytes
    )

    weights = loader.load()
    statistics = loader.head_statistics(weights) if needs_statistics(options.kv_cache) else {}
    forward: Forward[Any] = compressed(model.forward, options.kv_cache, statistics)
    backend: Backend
    if options.backend == "reference":
        backend = ReferenceBackend(forward, weights)
    else:
        memory = allocate(traced.caches, traced.recurrences, pools)
        calls = trace(forward, weights.is_quantized).calls
        backend = Program(calls, weights, memory, loader.isa, loader.threads)
    setup = describe(loader, traced, weights, options, pools, max_context)
    return Worker(backend, loader.isa), setup


def describe(
    loader: WeightLoader,
    traced: Trace,
    weights: Weights,
    options: EngineOptions,
    pools: Pools,
    max_context: int,
) -> Setup:
    appetite = Appetite.of(traced)
    fingerprint = f"fw-{loader.identity}-{loader.label}-{options.kv_cache}"
    if options.calibration:
        fingerprint += "-" + hashlib.sha256(loader.calibration_text.encode()).hexdigest()[:8]
    return Setup(
        weight_format=loader.label,
        weight_bytes=weights.nbytes,
        parameters=traced.parameters,
        step=StepWork.of(traced, {m: packed.layout for m, packed in weights.matrices.items()}),
        kv_bytes_per_token=block_bytes(traced.caches) // BLOCK_TOKENS,
        pools=pools,
        appetite=appetite,
        max_context=max_context,
        threads=loader.threads,
        fingerprint=fingerprint,
        promised_bytes=loader.packed_bytes + scratch_bytes(traced) + appetite.bytes_of(pools),
        kept_on_disk=loader.store.all_kept,
    )
