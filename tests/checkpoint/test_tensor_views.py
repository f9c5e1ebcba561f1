"""Views of stored tensors give what NumPy's indexing gives, however they are combined."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import gguf
import numpy as np
import pytest

from firstword.checkpoint.tensor_rules import SplitRows
from firstword.checkpoint.tensors import StoredTensor, digest_all_rows, digest_first_rows
from firstword.errors import ModelError

RANDOM = np.random.default_rng(0)


def store(folder, name, data, kind, shape):
    (folder / name).write_bytes(b"header" + data.tobytes())
    return StoredTensor(name, folder / name, 6, data.nbytes, kind, shape)


def halves(folder, name, *shape):
    values = RANDOM.standard_normal(shape).astype(np.float16)
    return store(folder, name, values, "f16", shape), values


def assert_holds(tensor, values):
    assert (tensor.shape, tensor.nbytes) == (values.shape, values.nbytes)
    assert tensor.read().tobytes() == values.tobytes()
    assert tensor.read(1, 2).tobytes() == values[1:3].tobytes()
    assert tensor in {replace(tensor)}  # a copy is equal and has the same hash


def test_views_combine(tmp_path):
    experts, values = halves(tmp_path, "experts", 3, 10, 5000)
    order = [29, 0, 1, 17, 1, 3, 16]
    assert_holds(experts.rows_at(order), values.reshape(30, -1)[order])
    assert_holds(experts.rows_at(order).part(2, 4), values.reshape(30, -1)[order[2:6]])
    up = experts.part(10, 10).transposed().rows_at(range(1, 5000, 2))
    expected = values[1].T[1::2]
    assert_holds(up, expected)
    assert_holds(up.transposed().part(3, 5), expected.T[3:8])
    assert_holds(replace(up.part(1, 2), shape=(20,)), expected[1:3].ravel())


def test_vectors_are_picked_from(tmp_path):
    bias, values = halves(tmp_path, "bias", 12)
    assert_holds(bias.rows_at(range(11, 0, -2)), values[::-2])
    assert_holds(bias.rows_at([4, 2, 9]), values[[4, 2, 9]])


def test_views_see_the_rows_of_interleaved_heads_in_transformers_order(tmp_path):
    tensor, values = halves(tmp_path, "q", 8, 3)
    tensor, values = replace(tensor, interleaved_heads=2), values[[0, 2, 1, 3, 4, 6, 5, 7]]
    assert_holds(tensor.rows_at([6, 1, 2]), values[[6, 1, 2]])
    assert_holds(tensor.part(1, 5), values[1:6])
    assert_holds(tensor.transposed(), values.T)


def test_quantized_rows_keep_their_blocks_until_they_are_transposed(tmp_path):
    kind = gguf.GGMLQuantizationType.Q8_0
    blocks = gguf.quantize(RANDOM.standard_normal((6, 64), np.float32), kind)
    picked = store(tmp_path, "w", blocks, "q8_0", (6, 64)).rows_at([5, 0, 2])
    assert (picked.type, picked.read().tobytes()) == ("q8_0", blocks[[5, 0, 2]].tobytes())
    assert picked.transposed().type == "f32"
    assert_holds(picked.transposed(), gguf.dequantize(blocks, kind)[[5, 0, 2]].T)


def test_threads_share_one_reading_of_a_transposed_matrix(tmp_path):
    tensor, values = halves(tmp_path, "w", 20, 64)
    swapped = tensor.transposed()
    swapped.read(0, 1)
    tensor.path.unlink()
    with ThreadPoolExecutor(3) as pool:
        chunks = list(pool.map(lambda first: swapped.read(first, 16), range(0, 64, 16)))
    assert np.concatenate(chunks).tobytes() == values.T.tobytes()


def test_alternating_rows_are_split_without_listing_them(tmp_path):
    rows = 1 << 20
    tensor = StoredTensor("mlp.both.weight", tmp_path, 0, 4 * rows, "f16", (rows, 2))
    parts = SplitRows("both", 2, {"gate": [[0]], "up": [[1]]})(tensor.name, tensor)
    assert [part.view.indices for part in parts.values()] == [range(i, rows, 2) for i in (0, 1)]
    for outside in (range(0), range(1, rows + 2, 2), range(3, -2, -1)):
        with pytest.raises(ModelError, match="belong together"):
            tensor.rows_at(outside)


def test_digests_are_those_of_the_tensors_in_the_files(tmp_path):
    (a, _), (b, _) = halves(tmp_path, "a", 6, 4), halves(tmp_path, "b", 2, 4)
    views = [a.rows_at([1, 3]), a.rows_at([0]), b.rows_at([1]).transposed()]
    assert digest_first_rows(views) == digest_first_rows([a, b])
    assert digest_all_rows(views) == digest_all_rows([a, b])


def test_views_that_do_not_fit_are_refused(tmp_path):
    (a, _), (b, _) = halves(tmp_path, "a", 6, 4), halves(tmp_path, "b", 2, 3, 5)
    for mistake in (lambda: a.rows_at([6]), lambda: a.rows_at([-1]), b.transposed):
        with pytest.raises(ModelError, match="belong together"):
            mistake()
