# Each target does all the set-up it needs, in .venv and build/.
PYTHON ?= python3
export PATH := $(CURDIR)/.venv/bin:$(PATH)
# Packages are compiled as they are first imported. Without a cache, each `import torch` takes 4 s.
unexport PYTHONDONTWRITEBYTECODE
INSTALL := .venv/bin/python -m pip install --quiet --no-compile
CTEST := ctest --output-on-failure --parallel 2 --test-dir
# Threads that spin while they wait would take the other process's time.
PYTEST_TWICE := OMP_WAIT_POLICY=passive pytest --numprocesses 2
# The compiler's own folder has omp.h.
TIDY = clang-tidy -p build/main --quiet --extra-arg=-idirafter$(shell $(CXX) -print-file-name=include)

CXX_SOURCES := $(shell find include src bindings tests examples -regex '.*\.\(h\|cpp\|cuh\|cu\)')

# TensorFlow's binding is compiled at import, so the build has no command for it.
BUILT_SOURCES := $(filter-out bindings/tensorflow/%,$(filter %.cpp,$(CXX_SOURCES)))
TENSORFLOW_FLAGS = -std=c++20 -DNDEBUG -Iinclude -Ibindings \
  -isystem $(wildcard .venv/lib/*/site-packages/tensorflow/include)

.PHONY: demo test setup build sanitize lint format wheel

demo: build
	ridgeline demo

test: setup lint sanitize wheel
	$(CTEST) build/main
	$(PYTEST_TWICE)
	$(PYTEST_TWICE) tests/jax
	pytest tests/tensorflow

setup: .venv/test.stamp build

# Incremental, so cheap enough to run every time.
build: .venv/build.stamp
	$(INSTALL) --no-build-isolation --editable . --config-settings=build-dir=build/main \
	  --config-settings=cmake.define.RIDGELINE_TESTS=$(if $(wildcard .venv/test.stamp),ON,OFF) \
	  --config-settings=cmake.define.RIDGELINE_WERROR=$(if $(CI),ON,OFF)

# The core alone, as C++ users build it, but without CUDA.
sanitize: .venv/build.stamp
	cmake -S . -B build/sanitized -G Ninja -DRIDGELINE_SANITIZE=ON -DRIDGELINE_TESTS=ON -DRIDGELINE_CUDA=OFF
	cmake --build build/sanitized
	$(CTEST) build/sanitized

lint: setup
	ruff check
	ruff format --check
	mypy
	clang-format --dry-run --Werror $(CXX_SOURCES)
	printf '%s\n' $(BUILT_SOURCES) | xargs -P "$$(nproc)" -n 1 $(TIDY)
	clang-tidy --quiet bindings/tensorflow/ops.cpp -- $(TENSORFLOW_FLAGS)

format: .venv/test.stamp
	ruff format
	clang-format -i $(CXX_SOURCES)

wheel: .venv/build.stamp
	.venv/bin/python -m pip wheel --no-build-isolation --no-deps --wheel-dir dist . \
	  --config-settings=build-dir=build/main

.venv/bin/python:
	$(PYTHON) -m venv .venv

.venv/%.stamp: requirements/%.txt requirements/build.txt | .venv/bin/python
	$(INSTALL) --requirement $<
	touch $@

# The C++ tests are built if their stamp is there, so it must come first.
.NOTPARALLEL:
.PRECIOUS: .venv/%.stamp
