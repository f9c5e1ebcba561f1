"""Runs the shares of a graph in one process, with a thread for each rank."""

import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from firstword.graph.rewrites.pipeline import choose_cuts, pipeline_stage
from firstword.graph.rewrites.sharding import sharded
from support.logits import plan_for
from support.programs import sized_groups

PATIENCE_S = 60


def logits_of(runner, chunks):
    """Runs one sequence, a chunk in each step. A stage before the last gives no rows."""
    rows, start = [], 0
    for chunk in chunks:
        plan = plan_for(runner.groups, [(chunk, start, range(20))])
        rows += [row.copy() for row in runner.outputs(plan)]
        start += len(chunk)
    return np.array(rows)


def logits_on_ranks(make_device, graph, weights, chunks, *, tensor=1, stages=1):
    """Returns the logits of each rank of the last stage."""
    barriers = [threading.Barrier(tensor, timeout=PATIENCE_S) for _ in range(stages)]
    parts = [[None] * tensor for _ in range(stages)]
    inboxes = [[queue.SimpleQueue() for _ in range(tensor)] for _ in range(stages)]

    def runner_of(stage, rank):
        def all_gather(shares):
            def gather(plan, inputs, out):
                [parts[stage][rank]] = inputs
                barriers[stage].wait()
                for share, part in zip(shares, parts[stage], strict=True):
                    out[:, share.start : share.stop] = part
                barriers[stage].wait()

            return gather

        def send(plan, inputs, out):
            inboxes[stage + 1][rank].put(inputs[0].copy())

        def receive(plan, inputs, out):
            out[:] = inboxes[stage][rank].get(timeout=PATIENCE_S)

        share = sharded(graph, rank, tensor, all_gather)
        share = pipeline_stage(share, choose_cuts(graph, stages), stage, receive=receive, send=send)
        return make_device().compile(share, weights.copy_for(share), sized_groups(graph))

    runners = [runner_of(stage, rank) for stage in range(stages) for rank in range(tensor)]
    with ThreadPoolExecutor(len(runners)) as threads:
        return list(threads.map(lambda runner: logits_of(runner, chunks), runners))[-tensor:]
