import functools

import pytest

from support import vision


@pytest.fixture(scope="session")
def seeing(tmp_path_factory):
    """A family's tiny checkpoint with a tower, made once."""
    return functools.cache(lambda family: vision.save_tiny(family, tmp_path_factory.mktemp("see")))
