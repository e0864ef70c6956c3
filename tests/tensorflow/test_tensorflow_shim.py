"""Building and caching the ops. Only the import of `ridgeline.tensorflow` runs a real compiler."""

import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import tensorflow as tf

from ridgeline._library import library_path
from ridgeline._tensorflow import shim


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "ridgeline"


@pytest.fixture
def compiler(tmp_path, monkeypatch):
    """Makes a shell script the compiler. `$out` is the file that it should write."""

    def install(script):
        path = tmp_path / "compiler.sh"
        path.write_text(f"for out; do :; done\n{script}\n")
        monkeypatch.setenv("CXX", f"sh '{path}'")

    return install


def test_pytorch_is_out_of_reach():
    with pytest.raises(ImportError):
        import torch  # noqa: F401


def test_missing_tensorflow():
    code = "import sys; sys.modules['tensorflow'] = None; import ridgeline.tensorflow"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "pip install 'ridgeline[tensorflow]'" in result.stderr.splitlines()[-1]


def test_old_tensorflow(monkeypatch):
    monkeypatch.setattr(tf, "__version__", "2.9.3")
    with pytest.raises(ImportError, match=r"got 2\.9\.3.*pip install 'tensorflow>="):
        shim.build()


def test_missing_compiler(cache, monkeypatch):
    monkeypatch.setenv("CXX", str(cache / "absent"))
    with pytest.raises(ImportError, match=r"cannot run the compiler .*absent.*Install g\+\+ 12"):
        shim.build()


def test_compile_error_is_shown_and_leaves_nothing(cache, compiler):
    compiler('echo half > "$out"; echo "error: no such header" >&2; exit 1')
    with pytest.raises(ImportError, match=r"(?s)Install g\+\+ 12.*error: no such header"):
        shim.build()
    assert list(cache.iterdir()) == []


def test_unusable_cache(cache):
    cache.write_text("a file in the folder's place")
    with pytest.raises(ImportError, match="Set XDG_CACHE_HOME"):
        shim.build()


@pytest.mark.usefixtures("cache")
def test_damaged_library(compiler):
    compiler('echo damaged > "$out"')
    with pytest.raises(ImportError, match=r"Delete .*\.so to have them compiled again"):
        shim.load()


def test_filled_cache_needs_no_compiler(compiler):
    compiler("exit 1")
    assert shim.build().read_bytes().startswith(b"\x7fELF")


def test_racing_builds_see_whole_files(cache, compiler):
    compiler('printf who > "$out"; sleep 0.1; printf le >> "$out"')
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda _: shim.build().read_text(), range(4))) == ["whole"] * 4
    assert len(list(cache.iterdir())) == 1


@pytest.mark.usefixtures("cache")
def test_cache_follows_tensorflow_and_the_sources(compiler, monkeypatch, tmp_path):
    compiler('touch "$out"')
    sources = shutil.copytree(library_path("python").parent / "source", tmp_path / "source")
    monkeypatch.setattr(shim, "library_path", lambda name: tmp_path / name)
    built = [shim.build()]
    for name in ("tensorflow/kernel.h", "ridgeline/norm.h"):
        (sources / name).write_text("// changed")
        built.append(shim.build())
    monkeypatch.setattr(tf, "__version__", "2.99.0")
    built.append(shim.build())
    monkeypatch.setattr(tf.sysconfig, "get_compile_flags", lambda: ["-DOTHER"])
    built.append(shim.build())
    assert len(set(built)) == 5
