import os
import tempfile

import without_torch  # noqa: F401

os.environ["KERAS_BACKEND"] = "tensorflow"

# An empty cache makes each run compile the ops. Name one to skip that.
_cache = tempfile.TemporaryDirectory()
os.environ.setdefault("XDG_CACHE_HOME", _cache.name)


def pytest_unconfigure():
    _cache.cleanup()
