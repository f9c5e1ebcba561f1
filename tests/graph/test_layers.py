"""Each call knows its transformer layer, and pipelines are cut by those numbers."""

import re

import pytest

from firstword import OptionError
from firstword.graph.graph import rewritten
from firstword.graph.ops.attention import StoreKV
from firstword.graph.ops.base import CacheOp
from firstword.graph.ops.control import HostCall
from firstword.graph.ops.rows import Add
from firstword.graph.rewrites.kv_compression import with_kv_format
from firstword.graph.rewrites.lowering import lowered
from firstword.graph.rewrites.pipeline import choose_cuts, pipeline_stage
from support.checkpoints import FAMILIES
from support.programs import family_graph


def num_layers(family):
    return FAMILIES[family].get("num_hidden_layers") or FAMILIES[family]["n_layer"]


def most_stages(family):
    return 1 if family == "gemma4_text" else num_layers(family)  # its layers all share KV


def stages_of(graph, count):
    cuts = choose_cuts(graph, count)
    return [pipeline_stage(graph, cuts, stage, receive=None, send=None) for stage in range(count)]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("rewrite", [False, True])
def test_each_call_knows_its_layer(family, rewrite):
    graph = family_graph(family)
    if rewrite:
        graph = lowered(with_kv_format(graph, "q8", {}), is_quantized=lambda _: True)
    assert graph.num_layers == num_layers(family)

    layers = [call.layer for call in graph.calls]
    first = layers.index(0)
    body = layers[first : layers.index(None, first)]
    assert body == sorted(body) and set(body) == set(range(num_layers(family)))
    assert first > 0 and set(layers[:first] + layers[first + len(body) :]) == {None}
    for call in graph.calls:
        for weight in call.op.weights:
            named = re.search(r"\.(?:layers|h)\.(\d+)\.", weight.name)
            if named:
                assert call.layer == int(named[1]), weight.name
            elif "per_layer" in weight.name:  # Gemma 4's first layer makes every layer's inputs
                assert call.layer == 0, weight.name
            else:
                assert call.layer is None, weight.name
        assert call.layer is None or not call.output.in_head
    for op, call in graph.calls_of(StoreKV):
        assert op.cache.layer == call.layer


@pytest.mark.parametrize("family", FAMILIES)
def test_stages_hold_whole_layers(family):
    graph = family_graph(family)
    for count in range(1, most_stages(family) + 1):
        stages = stages_of(graph, count)
        own = [[c for c in stage.calls if not isinstance(c.op, HostCall)] for stage in stages]
        assert [call for calls in own for call in calls] == list(graph.calls)
        assert all(stage.num_layers for stage in stages)
        assert sum(stage.num_layers for stage in stages) == graph.num_layers
        assert [stage.output for stage in stages] == [None] * (count - 1) + [graph.output]
    with pytest.raises(OptionError, match=f"at most {most_stages(family)} stages"):
        choose_cuts(graph, most_stages(family) + 1)


def test_layers_that_share_kv_stay_in_one_stage():
    kinds = ["sliding_attention", "full_attention"] * 4
    graph = family_graph("gemma4_text", num_hidden_layers=8, layer_types=kinds)
    readers = {call.layer: op.layer_cache.layer for op, call in graph.calls_of(CacheOp)}
    assert (readers[6], readers[7]) == (4, 5)
    for count in range(2, 6):
        stages = stages_of(graph, count)
        assert sum(len(stage.caches) for stage in stages) == len(graph.caches)
    assert choose_cuts(graph, 5) == [1, 2, 3, 4]
    with pytest.raises(OptionError, match="at most 5 stages"):
        choose_cuts(graph, 6)


@pytest.mark.parametrize("family", FAMILIES)
def test_extra_additions_do_not_move_the_cuts(family):
    """An adapter adds to the output of a product, which must not look like the end of a layer."""

    def with_addition(builder, call, inputs):
        output = builder.apply(call.op, *inputs)
        return builder.apply(Add(), output, output) if call.matrices else output

    graph = family_graph(family)
    adapted = rewritten(graph, with_addition)
    assert len(adapted.calls) > len(graph.calls)
    for count in range(1, most_stages(family) + 1):
        assert choose_cuts(adapted, count) == choose_cuts(graph, count)
        weights = [[stage.weights for stage in stages_of(g, count)] for g in (graph, adapted)]
        assert weights[0] == weights[1]
