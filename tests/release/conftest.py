import functools

import pytest

from release.cases import save_model


@pytest.fixture(scope="session")
def model_named(tmp_path_factory):
    """Gives the model of a name in release.cases, and writes each one only once."""
    folder = tmp_path_factory.mktemp("release")
    return functools.cache(lambda name: save_model(name, folder))
