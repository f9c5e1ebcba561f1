"""From a model's files to a worker."""

from dataclasses import dataclass

from firstword import hardware
from firstword.checkpoint import packing
from firstword.checkpoint.matching import match_tensors
from firstword.checkpoint.source import Source
from firstword.checkpoint.tensors import identify, read_safetensors
from firstword.config import EngineOptions
from firstword.models.layers import Decoder
from firstword.ops.isa import choose_isa
from firstword.ops.pages import allocate_pages, block_bytes, block_stride
from firstword.ops.program import Program, scratch_bytes
from firstword.ops.tracer import trace
from firstword.step import BLOCK_TOKENS
from firstword.worker.memory import require_room, size_pool
from firstword.worker.worker import Backend, ReferenceBackend, Worker


@dataclass(frozen=True)
class Setup:
    """What was decided while loading."""

    weight_format: str
    weight_bytes: int
    kv_bytes_per_token: int
    blocks: int
    max_context: int
    threads: int
    fingerprint: str


def load_worker(source: Source, model: Decoder, options: EngineOptions) -> tuple[Worker, Setup]:
    isa, threads = choose_isa(), options.threads or hardware.usable_cores()
    weight_format = "q8" if options.weights == "auto" else options.weights
    traced = trace(model.forward)
    fixed_bytes = scratch_bytes(traced)
    if options.backend == "reference":
        fixed_bytes += sum(4 * matrix.rows * matrix.columns for matrix in traced.matrices)
    available = hardware.available_bytes()

    # Refuse a model that cannot fit before downloading it.
    smallest = {m: packing.choose_layout(m, "bf16", weight_format) for m in traced.matrices}
    require_room(
        source.name, packing.packed_bytes(smallest) + fixed_bytes, available, weight_format
    )
    tensors = match_tensors(traced.weights, read_safetensors(source), model.naming, source.name)
    layouts = packing.choose_layouts(tensors, weight_format)
    fixed_bytes += packing.packed_bytes(layouts)
    require_room(source.name, fixed_bytes, available, weight_format)
    stride = block_stride(traced.caches)
    pool = size_pool(options, model.max_context, stride, available - fixed_bytes)

    weights = packing.pack_weights(tensors, layouts, isa, threads)
    backend: Backend
    if options.backend == "reference":
        backend = ReferenceBackend(model, weights)
    else:
        pages = allocate_pages(traced.caches, pool.blocks)
        backend = Program(model.forward, weights, pages, isa, threads)

    return Worker(backend, isa), Setup(
        weight_format=weight_format,
        weight_bytes=weights.nbytes,
        kv_bytes_per_token=block_bytes(traced.caches) // BLOCK_TOKENS,
        blocks=pool.blocks,
        max_context=pool.max_context,
        threads=threads,
        fingerprint=f"fw-{identify(tensors.values())}-{weight_format}-{options.kv_cache}",
    )
