"""Turns a stage into kernels with their arguments, and with grids for a size of step."""

import ctypes
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, get_args

import numpy as np

from firstword.devices.cpu.memory import cache_bytes
from firstword.devices.cuda import tiles
from firstword.devices.cuda.compiler import Kernel
from firstword.devices.cuda.memory import Buffers, Constants, Pools, rows_at
from firstword.devices.cuda.stages import (
    GROUP,
    buffer_bytes,
    divide_up,
    is_chain,
    most_pieces,
    round_up,
    unfused,
)
from firstword.devices.cuda.step_data import PARTIALS, AttentionTasks, TaskList
from firstword.devices.cuda.structs import ENUMS, TYPES, struct
from firstword.devices.stages import Stage
from firstword.errors import ModelError
from firstword.graph.caches import Convolution, LayerCache, Recurrence, StateSpace
from firstword.graph.graph import Call, Graph
from firstword.graph.layouts import PANEL_ROWS
from firstword.graph.ops.adapters import Adapt
from firstword.graph.ops.attention import Attention
from firstword.graph.ops.base import Op, Value
from firstword.graph.ops.delta_net import DeltaNet
from firstword.graph.ops.products import ExpertLinear, Linear
from firstword.graph.ops.routing import Routing
from firstword.graph.ops.rows import MixHeads, Norm
from firstword.graph.ops.state_space import Convolve, Scan

MAX_EXPERTS = 1024
STOP_CLOCK = Kernel.of("stop_clock", threads=32)
# Each kernel asserts that its struct Shared fits the bytes that it is given here or in tiles.py.
SAMPLE = Kernel.of("sample", threads=1024, shared_bytes=9 << 10)
_TOKEN_STAGES = 8
_SCAN_BATCH_ROWS = 16
_SEQUENCE_BLOCKS = 64  # a recurrent kernel's blocks take any further sequences in turns
_CHAIN_BYTES = 16 << 10


class StepShape(NamedTuple):
    """All that the launches of a step depend on."""

    rows: int  # a power of two; the step may have fewer
    attention: tuple[tiles.AttentionKind, ...] = ()


class Launch(NamedTuple):
    kernel: Kernel
    grid: tuple[int, int]
    arguments: Any  # its `launch` field is still to be filled in


Launcher = Callable[[StepShape], Iterator[Launch]]


def spare_bytes(graph: Graph, step_rows: int) -> int:
    """The working memory of sampling, attention, DeltaNet and experts, which they use in turn."""
    sizes = [2 * buffer_bytes(graph.output, step_rows) if graph.output else 0]
    for attention, call in graph.calls_of(Attention):
        dim = attention.cache.head_dim
        sizes.append(4 * PARTIALS * call.output.width // dim * round_up(4 + dim, 4))
    for delta_net, _ in graph.calls_of(DeltaNet):
        sizes.append(buffer_bytes(_tokens_of(delta_net.recurrence), step_rows))
    for _, call in graph.calls_of(ExpertLinear):
        sizes.append(16 * step_rows * call.output.fanout)  # the sorted rows, and a tile for each
    return max(sizes)


def _shared_bytes(op: Op) -> int:
    """A row operation's shared memory, rounded coarsely so that models can share kernels."""
    if isinstance(op, Norm):  # it keeps a whole head, and two floats for each of 64 half-warps
        return round_up(4 * op.head_dim, _CHAIN_BYTES) + 64 * 8
    return _CHAIN_BYTES if isinstance(op, MixHeads | Routing | Adapt) else 0


def _token_floats(layer: Recurrence) -> int:
    """The size of a Token in kernels/delta_net.cuh."""
    return 2 * round_up(layer.key_dim, PANEL_ROWS) + round_up(layer.value_dim, GROUP) + 4


def _tokens_of(layer: Recurrence) -> Value:
    return Value(layer.value_heads * _token_floats(layer))


class Binder:
    """Gives each description in a stage the memory that it stands for."""

    def __init__(
        self,
        gpu: tiles.Size,
        constants: Constants,
        buffers: Buffers,
        pools: Pools,
        only_tile: tiles.ProductTile | None,
    ) -> None:
        self._gpu, self._constants, self._buffers, self._pools = gpu, constants, buffers, pools
        self._only_tile = only_tile
        self.product_tiles: set[tuple[str, tiles.ProductTile]] = set()  # chosen so far, by layout
        self.task_lists: list[TaskList] = []  # those that a step must bring

    def bind(self, stage: Stage) -> Launcher:
        if is_chain(stage):
            return self._chain(stage)
        match op := stage[0].op:
            case Linear():
                return self._products(stage)
            case ExpertLinear():
                return self._experts(stage)
            case Attention():
                return self._attention(op, stage[0])
            case DeltaNet():
                return self._delta_net(op.recurrence, stage[0])
            case Convolve():
                return self._convolve(op.convolution, stage[0])
            case Scan():
                return self._scan(op.space, stage[0])
        raise NotImplementedError(f"The GPU has no kernel for {type(op).__name__}.")

    def sampling(self, logits: Value, results: Callable[[], int]) -> Launcher:
        logit_bytes = buffer_bytes(logits, self._buffers.step_rows)

        def launches(shape: StepShape) -> Iterator[Launch]:
            arguments = struct(
                "Sampling",
                logits=self._buffers.rows(logits),
                edited=rows_at(self._buffers.spare, logits),
                candidates=rows_at(self._buffers.spare + logit_bytes, logits),
                results=results(),
            )
            yield Launch(SAMPLE, (shape.rows, 1), arguments)

        return launches

    def _task_list(self, kind: TaskList) -> int:
        if kind not in self.task_lists:
            self.task_lists.append(kind)
        return self.task_lists.index(kind)

    def _chain(self, stage: Stage) -> Launcher:
        output = stage[0].output
        chain = struct(
            "RowChain",
            partials=self._buffers.spare,
            fanout=output.fanout,
            has_step_rows=not output.in_head,
        )
        names, shared_bytes = [], 0
        for call, entry in zip(stage, chain.calls, strict=False):
            op = unfused(call.op)
            name, arguments = type(op).__name__, self._row_op(op, call)
            names.append(f"{name}{{}}" if op is call.op else f"Quantized<{name}>{{}}")
            ctypes.memmove(entry.op, ctypes.byref(arguments), ctypes.sizeof(arguments))
            shared_bytes = max(shared_bytes, _shared_bytes(op))
        width = max(value.width for call in stage for value in (*call.inputs, call.output))
        parts = most_pieces(stage)

        def launches(shape: StepShape) -> Iterator[Launch]:
            rows = shape.rows * output.fanout
            threads, pieces = tiles.chain_tile(self._gpu, rows, width, parts)
            kernel = Kernel.of("rows", threads, shared_bytes, chain="+".join(names))
            yield Launch(kernel, (rows, pieces), chain)

        return launches

    def _row_op(self, op: Op, call: Call) -> Any:
        """Fills the struct that has the operation's name, as arguments.cuh describes."""
        name, inputs = type(op).__name__, iter(call.inputs)
        if name not in TYPES:
            raise NotImplementedError(f"The GPU has no kernel for {name}.")
        converters: dict[object, Callable[[Any], object]] = {
            ctypes.c_void_p: self._constants.floats,
            ctypes.c_float: self._constants.number,
            TYPES["Matrix"]: self._constants.matrix,
            TYPES["Pages"]: self._pools.pages,
        }
        values: dict[str, object] = {}
        for field, kind in TYPES[name]._fields_:
            if kind is not TYPES["Rows"]:
                attribute = getattr(op, field)
                values[field] = converters[kind](attribute) if kind in converters else attribute
            elif value := call.output if field == "out" else next(inputs, None):
                values[field] = self._buffers.rows(value)
        return struct(name, **values)

    def _shared_arguments(self, stage: Stage) -> tuple[Any, str]:
        """Gives what products of either kind have in common, and their layout."""
        x, matrix = stage[0].inputs[0], self._constants.matrix(stage[0].matrices[0])
        arguments = struct(
            "Products",
            x=self._buffers.rows(x),
            panel_bytes=matrix.panel_bytes,
            count=len(stage),
            rows_per_input=stage[0].output.fanout // x.fanout,
        )
        for call, product in zip(stage, arguments.products, strict=False):
            product.out = self._buffers.rows(call.output)
        return arguments, ENUMS["Layout"][matrix.layout.value]

    def _product_tile(self, layout: str, rows: int, outputs: int) -> tiles.ProductTile:
        tile = self._only_tile or tiles.product_tile(self._gpu, layout, rows, outputs)
        self.product_tiles.add((layout, tile))
        return tile

    def _product_launch(
        self, arguments: Any, layout: str, tile: tiles.ProductTile, row_tiles: int
    ) -> Launch:
        output_tiles = 0
        for product in arguments.products[: arguments.count]:
            product.first_tile = output_tiles
            output_tiles += divide_up(product.out.width, PANEL_ROWS * tile.panels)
        kernel = tiles.product_kernel(self._gpu, layout, tile)
        return Launch(kernel, (row_tiles, output_tiles), arguments)

    def _products(self, stage: Stage) -> Launcher:
        arguments, layout = self._shared_arguments(stage)
        for call, product in zip(stage, arguments.products, strict=False):
            assert isinstance(call.op, Linear)
            product.weights = self._constants.matrix(call.op.weight).data
            product.bias = self._constants.floats(call.op.bias)
        outputs = sum(call.output.width for call in stage)

        def launches(shape: StepShape) -> Iterator[Launch]:
            tile = self._product_tile(layout, shape.rows, outputs)
            yield self._product_launch(arguments, layout, tile, divide_up(shape.rows, tile.rows))

        return launches

    def _experts(self, stage: Stage) -> Launcher:
        arguments, layout = self._shared_arguments(stage)
        for call, product in zip(stage, arguments.products, strict=False):
            matrices = [self._constants.matrix(matrix) for matrix in call.matrices]
            if len({matrix.layout.value for matrix in matrices}) > 1:
                raise ModelError(f"The experts of {call.matrices[0].name} differ in their type.")
            product.weights = self._constants.array(np.array([m.data for m in matrices], np.uint64))
            assert isinstance(call.op, ExpertLinear)
            product.bias = self._constants.joined(call.op.biases)
        experts, choices = len(stage[0].matrices), stage[0].output.fanout
        outputs = sum(call.output.width for call in stage)
        arguments.sorted_rows = self._buffers.spare
        arguments.tiles = self._buffers.spare + 4 * self._buffers.step_rows * choices
        sorting = struct(
            "Sorting",
            routes=self._buffers.rows(stage[0].inputs[1]),
            tiles=arguments.tiles,
            sorted_rows=arguments.sorted_rows,
            experts=experts,
        )

        def launches(shape: StepShape) -> Iterator[Launch]:
            rows = shape.rows * choices
            chosen = min(rows, experts)
            # Popular experts get more than the mean number of rows.
            usual = min(shape.rows, divide_up(2 * rows, chosen))
            tile = self._product_tile(layout, usual, outputs * chosen)
            sorting.tile_rows = tile.rows
            sorting.most_tiles = chosen + (rows - chosen) // tile.rows
            sort = Kernel.of("sort_experts", 256, 8 * MAX_EXPERTS, max_experts=MAX_EXPERTS)
            yield Launch(sort, (1, 1), sorting)
            yield self._product_launch(arguments, layout, tile, sorting.most_tiles)

        return launches

    def _attention(self, op: Attention, call: Call) -> Launcher:
        cache = op.cache
        group = call.output.width // cache.head_dim // cache.kv_heads

        def bind(kind: tiles.AttentionKind) -> tuple[tiles.AttentionTile, Kernel, Any]:
            tile, biases = tiles.attention_tile(cache, group, kind), op.distance_biases
            sight = cache.window, cache.bidirectional, cache.image_rows > 0
            tasks = AttentionTasks(kind, group, tile.queries, *sight)
            arguments = struct(
                "Attention",
                queries=self._buffers.rows(call.inputs[0]),
                out=self._buffers.rows(call.output),
                cache=self._pools.pages(cache),
                partials=self._buffers.spare,
                sinks=self._constants.floats(op.sinks),
                scale=op.scale,
                soft_cap=op.soft_cap,
                task_list=self._task_list(tasks),
                distance_biases=self._constants.floats(biases),
                reach=biases.taps // 2 if biases else 0,
            )
            return tile, tiles.attention_kernel(cache, group, tile, op.soft_cap > 0), arguments

        by_kind = {kind: bind(kind) for kind in get_args(tiles.AttentionKind)}

        def launches(shape: StepShape) -> Iterator[Launch]:
            for kind in shape.attention:
                tile, kernel, arguments = by_kind[kind]
                # The grid is a guess at the number of tasks. Its blocks take any more in turns.
                spans = shape.rows if kind == "long" else 4 * min(shape.rows, 128)
                blocks = divide_up(spans * group, tile.queries) * cache.kv_heads
                yield Launch(kernel, (max(blocks, 3 * self._gpu.multiprocessors), 1), arguments)

        return launches

    def _states(self, layer: LayerCache) -> Any:
        address, block_bytes, group = self._pools.locate(layer)
        return struct(
            "States",
            data=address,
            slot_stride=block_bytes // 4,
            cache_group=group,
            task_list=self._task_list(None),
        )

    def _convolve(self, layer: Convolution, call: Call) -> Launcher:
        arguments = struct(
            "Convolve",
            x=self._buffers.rows(call.inputs[0]),
            out=self._buffers.rows(call.output),
            filter=self._constants.floats(layer.filter),
            bias=self._constants.floats(layer.bias),
            states=self._states(layer),
            taps=layer.filter.taps,
            silu=layer.silu,
        )

        def launches(shape: StepShape) -> Iterator[Launch]:
            kernel = Kernel.of("convolve", threads=1024 if shape.rows > 256 else 128)
            grid = min(shape.rows, _SEQUENCE_BLOCKS), divide_up(layer.filter.rows, 32)
            yield Launch(kernel, grid, arguments)

        return launches

    def _scan(self, layer: StateSpace, call: Call) -> Launcher:
        arguments = struct(
            "Scan",
            xbc=self._buffers.rows(call.inputs[0]),
            steps=self._buffers.rows(call.inputs[1]),
            out=self._buffers.rows(call.output),
            rates=self._constants.floats(layer.rates),
            biases=self._constants.floats(layer.biases),
            skips=self._constants.floats(layer.skips),
            states=self._states(layer),
            groups=layer.groups,
        )
        threads = round_up(layer.head_dim, 32)
        kernel = Kernel.of(
            "scan",
            threads,
            shared_bytes=4 * _SCAN_BATCH_ROWS * (2 * layer.state_dim + threads + 2),
            head_dim=layer.head_dim,
            state_dim=layer.state_dim,
            batch_rows=_SCAN_BATCH_ROWS,
        )

        def launches(shape: StepShape) -> Iterator[Launch]:
            yield Launch(kernel, (min(shape.rows, _SEQUENCE_BLOCKS), layer.heads), arguments)

        return launches

    def _delta_net(self, layer: Recurrence, call: Call) -> Launcher:
        qkv, forgetting, writing = map(self._buffers.rows, call.inputs)
        arguments = struct(
            "DeltaNet",
            qkv=qkv,
            forgetting=forgetting,
            writing=writing,
            out=self._buffers.rows(call.output),
            tokens=rows_at(self._buffers.spare, _tokens_of(layer)),
            filter=self._constants.floats(layer.filter),
            rates=self._constants.floats(layer.rates),
            biases=self._constants.floats(layer.biases),
            states=self._states(layer),
            head_stride=cache_bytes(layer) // 4 // layer.value_heads,
            key_heads=layer.key_heads,
            value_heads=layer.value_heads,
            taps=layer.filter.taps,
            tiled=layer.tiled,
        )
        sizes = {"key_dim": layer.key_dim, "value_dim": layer.value_dim}
        token_bytes = 4 * _token_floats(layer)
        tokens = Kernel.of("delta_tokens", 128, token_bytes, **sizes)
        threads = round_up(layer.value_dim, GROUP)
        rule = Kernel.of(
            "delta_rule", threads, _TOKEN_STAGES * token_bytes, stages=_TOKEN_STAGES, **sizes
        )

        def launches(shape: StepShape) -> Iterator[Launch]:
            yield Launch(tokens, (shape.rows, layer.value_heads), arguments)
            yield Launch(rule, (min(shape.rows, _SEQUENCE_BLOCKS), layer.value_heads), arguments)

        return launches
