"""Cuts one rank's share out of a model's graph."""

from typing import Protocol

from firstword.graph.graph import Graph
from firstword.graph.ops.control import HostFunction
from firstword.graph.rewrites.pipeline import choose_cuts, pipeline_stage
from firstword.graph.rewrites.sharding import Shares, sharded
from firstword.parallel.layout import RankLayout


class Transport(Protocol):
    """The traffic between ranks that a share's host calls carry out."""

    rank: int

    def all_gather(self, shares: Shares) -> HostFunction: ...

    @property
    def send_on(self) -> HostFunction: ...

    @property
    def receive(self) -> HostFunction: ...


def check_layout(graph: Graph, layout: RankLayout) -> None:
    """Refuses a layout that the model cannot be split into, before any rank is started."""
    choose_cuts(graph, layout.stages)
    sharded(graph, 0, layout.tensor, all_gather=lambda _: lambda *_: None)


def share_of(graph: Graph, layout: RankLayout, peers: Transport) -> Graph:
    return pipeline_stage(
        sharded(graph, peers.rank % layout.tensor, layout.tensor, peers.all_gather),
        choose_cuts(graph, layout.stages),
        layout.stage_of(peers.rank),
        receive=peers.receive,
        send=peers.send_on,
    )
