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
from firstword.ops.pages import allocate, block_bytes, by_reach
from firstword.ops.program import Program, scratch_bytes
from firstword.ops.tracer import Trace, trace
from firstword.step import BLOCK_TOKENS, Pools
from firstword.worker.memory import Appetite, require_room, size_pools
from firstword.worker.weights import Encode, WeightLoader
from firstword.worker.worker import Backend, ReferenceBackend, Worker


@dataclass(frozen=True)
class StepWork:
    """What a step must do at the least, from which the hardware's limits follow."""

    matrix_bytes: int  # read once a step
    int8_products: int  # multiply-adds a row, in the layers
    float_products: int
    # These two leave out sliding windows, whose work stops growing.
    attention_products: int  # multiply-adds a row and position
    kv_bytes: int  # read for each position


def _step_work(traced: Trace, weights: Weights) -> StepWork:
    """Of experts it counts as many as one token chooses."""
    used = {m: c.output.in_head for c in traced.calls for m in c.matrices[: c.output.fanout]}
    products = {True: 0, False: 0}
    for matrix in (matrix for matrix, in_head in used.items() if not in_head):
        products[weights.is_quantized(matrix)] += matrix.rows * matrix.columns
    full, _ = by_reach(traced.caches)
    attention = (call for call in traced.calls if call.kind == "attention" and call.cache in full)
    return StepWork(
        sum(weights.matrices[matrix].panels.nbytes for matrix in used),
        products[True],
        products[False],
        sum(2 * call.output.width for call in attention),
        block_bytes(full) // BLOCK_TOKENS,
    )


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


def load_worker(
    checkpoint: Checkpoint, model: Decoder, options: EngineOptions, encode: Encode, promised: int
) -> tuple[Worker, Setup]:
    """`promised` bytes of the free memory belong to another model."""
    loader = WeightLoader(checkpoint, model, options, encode)
    traced = trace(compressed(model.forward, options.kv_cache, {}))
    parameters = sum(matrix.rows * matrix.columns for matrix in traced.matrices)
    left = hardware.available_bytes() - promised - scratch_bytes(traced)
    if options.backend == "reference":
        left -= 4 * parameters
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
        backend = Program(forward, weights, memory, loader.isa, loader.threads)

    fingerprint = f"fw-{loader.identity}-{loader.label}-{options.kv_cache}"
    if options.calibration:
        fingerprint += "-" + hashlib.sha256(loader.calibration_text.encode()).hexdigest()[:8]
    return Worker(backend, loader.isa), Setup(
        weight_format=loader.label,
        weight_bytes=weights.nbytes,
        parameters=parameters,
        step=_step_work(traced, weights),
        kv_bytes_per_token=block_bytes(traced.caches) // BLOCK_TOKENS,
        pools=pools,
        appetite=appetite,
        max_context=max_context,
        threads=loader.threads,
        fingerprint=fingerprint,
        promised_bytes=loader.packed_bytes + scratch_bytes(traced) + appetite.bytes_of(pools),
        kept_on_disk=loader.store.all_kept,
    )
