"""Tensor parallelism: rewrites a graph into one rank's share of it.

Every matrix is split by its output rows, so no sum is ever split and the output is bit-identical to
that of one process. A tensor is computed only when a call asks for it: attention asks for this
rank's heads, and a call that needs all of it causes an all-gather.
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise

from firstword.errors import OptionError
from firstword.graph.graph import Call, Graph, GraphBuilder
from firstword.graph.layouts import PANEL_ROWS
from firstword.graph.ops.attention import KVOp, StoreKV
from firstword.graph.ops.base import Value
from firstword.graph.ops.columns import Columns
from firstword.graph.ops.control import HostCall, HostFunction
from firstword.graph.ops.split_rules import ByColumn, ByHead, ByKVHead, ByMatrixRow, Whole

Shares = tuple[range, ...]  # the columns of each rank
AllGather = Callable[[Shares], HostFunction]


def sharded(graph: Graph, rank: int, ranks: int, all_gather: AllGather) -> Graph:
    """Gives one rank's graph, which uses parts of the weights and ends with the whole output."""
    if ranks == 1:
        return graph
    builder = GraphBuilder()
    output = builder.replay(graph, _Sharding(builder, rank, ranks, all_gather).emit)
    return Graph(builder.calls, output.whole() if output else None)


def evenly(count: int, parts: int) -> Shares:
    """Divides range(count) into parts. The earlier parts get what is left over."""
    edges = [-(-count * part // parts) for part in range(parts + 1)]
    return tuple(range(*pair) for pair in pairwise(edges))


class _Lazy:
    """A tensor whose calls are recorded only once this rank's part, or all of it, is asked for.

    `shares` is how it is best split, or None if every rank has all of it anyway.
    """

    def __init__(
        self,
        width: int,
        shares: Shares | None,
        part: Callable[[Shares], Value],
        whole: Callable[[], Value],
    ) -> None:
        self.width, self.shares = width, shares
        self.part, self.whole = functools.cache(part), functools.cache(whole)


def _scaled(shares: Shares, times: int, over: int = 1) -> Shares:
    return tuple(range(share.start // over * times, share.stop // over * times) for share in shares)


def _at_head_edges(shares: Shares, head_dim: int) -> bool:
    return not any(share.start % head_dim or share.stop % head_dim for share in shares)


def _kv_shares(kv_heads: int, ranks: int) -> Shares:
    """Gives each rank's KV heads. Where ranks outnumber them, several hold a copy of one."""
    if kv_heads >= ranks:
        return evenly(kv_heads, ranks)
    return tuple(range(i, i + 1) for i, own in enumerate(evenly(ranks, kv_heads)) for _ in own)


def _query_shares(heads: int, kv_heads: int, ranks: int) -> Shares:
    if heads < ranks:
        raise OptionError(
            f"This model has {heads} attention heads, too few for --tensor-parallel {ranks}. "
            "Lower it, and use --pipeline-parallel or --replicas for the other ranks."
        )
    sharing = heads // kv_heads
    if kv_heads >= ranks:
        return _scaled(evenly(kv_heads, ranks), sharing)
    return tuple(
        range(head * sharing + own.start, head * sharing + own.stop)
        for head, holders in enumerate(evenly(ranks, kv_heads))
        for own in evenly(sharing, len(holders))
    )


class _Sharding:
    def __init__(self, builder: GraphBuilder, rank: int, ranks: int, all_gather: AllGather) -> None:
        self._apply, self._all_gather = builder.apply, all_gather
        self._rank, self._ranks = rank, ranks

    def emit(self, call: Call, inputs: list[_Lazy]) -> _Lazy:
        match rule := call.op.split_rule:
            case Whole():
                return self._everywhere(self._apply(call.op, *(x.whole() for x in inputs)))
            case ByColumn():
                return self._by_column(call, rule, inputs)
            case ByHead():
                return self._by_head(call, rule, inputs)
            case ByMatrixRow():
                return self._by_matrix_row(call, rule, inputs)
            case ByKVHead():
                return self._by_kv_head(call, inputs)

    def _cut(self, x: Value, columns: range) -> Value:
        if len(columns) == x.width:
            return x
        return self._apply(Columns(columns.start, len(columns), x.width), x)

    def _everywhere(self, x: Value) -> _Lazy:
        return _Lazy(x.width, None, lambda shares: self._cut(x, shares[self._rank]), lambda: x)

    def _split(self, width: int, shares: Shares | None, part: Callable[[Shares], Value]) -> _Lazy:
        """A tensor that can be computed in any shares, and is gathered when it is needed whole."""

        def whole() -> Value:
            if shares is None:
                return lazy.part((range(width),) * self._ranks)
            gather = HostCall("all-gather", self._all_gather(shares), width)
            return self._apply(gather, lazy.part(shares))

        lazy = _Lazy(width, shares, part, whole)
        return lazy

    def _by_column(self, call: Call, rule: ByColumn, inputs: list[_Lazy]) -> _Lazy:
        width = call.output.width
        split = [x for x in inputs[: rule.inputs] if x.width == width]

        def part(shares: Shares) -> Value:
            op = call.op.for_columns(shares[self._rank])
            return self._apply(op, *(x.part(shares) if x in split else x.whole() for x in inputs))

        return self._split(width, next((x.shares for x in reversed(split) if x.shares), None), part)

    def _by_head(self, call: Call, rule: ByHead, inputs: list[_Lazy]) -> _Lazy:
        x, *others = inputs

        def compute(heads: Value, columns: range) -> Value:
            return self._apply(call.op.for_columns(columns), heads, *(y.whole() for y in others))

        def part(shares: Shares) -> Value:
            if not _at_head_edges(shares, rule.out_dim):
                return self._cut(lazy.whole(), shares[self._rank])
            wanted = _scaled(shares, rule.in_dim, rule.out_dim)
            return compute(x.part(wanted), wanted[self._rank])

        best = None
        if x.shares and _at_head_edges(x.shares, rule.in_dim):
            best = _scaled(x.shares, rule.out_dim, rule.in_dim)
        lazy = _Lazy(call.output.width, best, part, lambda: compute(x.whole(), range(x.width)))
        return lazy

    def _by_matrix_row(self, call: Call, rule: ByMatrixRow, inputs: list[_Lazy]) -> _Lazy:
        width, x = call.output.width, inputs[0].whole()

        def part(shares: Shares) -> Value:
            own = shares[self._rank]
            spare = own.start % PANEL_ROWS  # packed rows can be taken only from a panel's edge
            op = call.op.for_columns(range(own.start - spare, own.stop))
            product = self._apply(op, x, *(other.whole() for other in inputs[1:]))
            return self._cut(product, range(spare, spare + len(own)))

        panels, best = -(-width // PANEL_ROWS), None
        if rule.worth_splitting and panels >= self._ranks:
            aligned = _scaled(evenly(panels, self._ranks), PANEL_ROWS)
            best = tuple(range(share.start, min(share.stop, width)) for share in aligned)
        return self._split(width, best, part)

    def _by_kv_head(self, call: Call, inputs: list[_Lazy]) -> _Lazy:
        """Splits a call on the KV cache. It is recorded at once, as such calls must keep order."""
        assert isinstance(call.op, KVOp)
        cache = call.op.cache
        kv_heads = _kv_shares(cache.kv_heads, self._ranks)
        op = replace(call.op, cache=replace(cache, kv_heads=len(kv_heads[self._rank])))
        if isinstance(op, StoreKV):
            kv_shares = _scaled(kv_heads, cache.head_dim)
            return self._everywhere(self._apply(op, *(x.part(kv_shares) for x in inputs)))
        [queries] = inputs
        heads = _query_shares(queries.width // cache.head_dim, cache.kv_heads, self._ranks)
        shares = _scaled(heads, cache.head_dim)
        own = self._apply(op.for_columns(shares[self._rank]), queries.part(shares))

        def part(wanted: Shares) -> Value:
            return own if wanted == shares else self._cut(lazy.whole(), wanted[self._rank])

        lazy = self._split(queries.width, shares, part)
        return lazy
