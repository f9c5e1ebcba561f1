import functools
import os
import shutil

os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["TOKENIZERS_PARALLELISM"] = "false"
os.environ["OPENBLAS_NUM_THREADS"] = os.environ["OMP_NUM_THREADS"] = "1"
os.environ["DO_NOT_TRACK"] = os.environ["PYDANTIC_AI_NO_VERSION_CHECK"] = "1"
os.environ["ANTHROPIC_OPEN_TELEMETRY"] = "false"
for name in [name for name in os.environ if name.startswith("FIRSTWORD_")]:
    del os.environ[name]

import hypothesis  # noqa: E402
import pytest  # noqa: E402

from firstword import LLM  # noqa: E402
from firstword.checkpoint.store import Store  # noqa: E402
from firstword.devices.cpu.isa import runnable_isas  # noqa: E402
from support import adapters, checkpoints, encoders, vision  # noqa: E402

_LARGE_BYTES = 32 << 20

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """Long files first, so that the workers end together."""
    longest = ["soak", "sanitizers", "same_bits", "parallel", "clients", "instruction_sets"]
    ranks = {f"test_{name}": rank for rank, name in enumerate(longest)}
    items.sort(key=lambda item: ranks.get(item.path.stem, len(ranks)))


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    """The cache folder takes gigabytes and explains no failure, so it is always removed."""
    folder = tmp_path_factory.mktemp("cache")
    os.environ["FIRSTWORD_CACHE_DIR"] = str(folder)
    yield folder
    shutil.rmtree(folder, ignore_errors=True)


def _drop_large_packed_weights(cache_folder):
    """Those that several test files use are kept, since packing them again takes seconds."""
    shared_as_q8 = checkpoints.GPT2, checkpoints.GRANITES[0]
    for entry in Store(cache_folder).entries():
        is_shared = entry.model == checkpoints.SMOL or (
            entry.model in shared_as_q8 and entry.kind == "q8 weights"
        )
        if entry.nbytes > _LARGE_BYTES and not is_shared:
            entry.path.unlink(missing_ok=True)


@pytest.fixture(scope="module", autouse=True)
def _small_cache_after_each_file(_own_cache):
    yield
    _drop_large_packed_weights(_own_cache)


@pytest.fixture(autouse=True)
def _small_cache_after_each_large_model(request, _own_cache):
    """A test that goes through the largest models would otherwise leave them side by side."""
    yield
    if any(model in request.node.name for model in (*checkpoints.GRANITES, *encoders.EMBEDDERS)):
        _drop_large_packed_weights(_own_cache)


@pytest.fixture(params=list(runnable_isas()))
def isa(request):
    return runnable_isas()[request.param]


@pytest.fixture(scope="session")
def smol():
    with LLM(checkpoints.SMOL) as llm:
        yield llm


@pytest.fixture(scope="session")
def tiny_of(tmp_path_factory):
    """A family's tiny checkpoint, made once."""
    return functools.cache(
        lambda family: checkpoints.save_tiny(family, tmp_path_factory.mktemp("tiny"))
    )


@pytest.fixture(scope="session")
def tiny_llama(tiny_of):
    return tiny_of("llama")


@pytest.fixture(params=list(checkpoints.FAMILIES))
def tiny(request, tiny_of):
    return tiny_of(request.param)


@pytest.fixture(scope="session")
def embedder_of(tmp_path_factory):
    """A family's tiny embedding model, made once."""
    return functools.cache(
        lambda family: encoders.save_embedder(family, tmp_path_factory.mktemp("embedder"))
    )


@pytest.fixture(scope="session")
def mini():
    with LLM(encoders.MINI) as llm:
        yield llm


@pytest.fixture(scope="session")
def tiny_adapters(tiny_llama, tmp_path_factory):
    """Two adapters of the tiny Llama, with different ranks and layers."""
    folder = tmp_path_factory.mktemp("adapters")
    some = {"target_modules": ["q_proj", "down_proj", "lm_head"], "r": 17, "spread": 0.1}
    return {
        "all": str(adapters.save_adapter(tiny_llama, folder / "all", spread=0.1)),
        "some": str(adapters.save_adapter(tiny_llama, folder / "some", seed=1, **some)),
    }


@pytest.fixture(scope="session")
def seeing(tmp_path_factory):
    """A family's tiny checkpoint with a vision tower, made once."""
    return functools.cache(lambda family: vision.save_tiny(family, tmp_path_factory.mktemp("see")))
