# Each target does all the set-up it needs, in .venv and build/.
PYTHON ?= python3
# For `wheel` and `test-wheel`. conda and mamba take the same arguments.
CONDA ?= micromamba
CONDA_CREATE = $(CONDA) create --quiet --yes --override-channels --channel conda-forge
export PATH := $(CURDIR)/.venv/bin:$(PATH)
# Packages are compiled as they are first imported. Without a cache, each `import torch` takes 4 s.
unexport PYTHONDONTWRITEBYTECODE
INSTALL := .venv/bin/python -m pip install --quiet --no-compile
# What the backend would have pip fetch for an isolated build, such as NVIDIA's compiler.
INSTALL_FOR_MACHINE := PYTHONPATH=backend .venv/bin/python -c \
  'import ridgeline_backend as b; print(*b.get_requires_for_build_wheel(), sep="\n")' | \
  $(INSTALL) --requirement /dev/stdin
CTEST := ctest --output-on-failure --parallel 2 --test-dir
# Threads that spin while they wait would take the other process's time.
PYTEST_TWICE := OMP_WAIT_POLICY=passive pytest --numprocesses 2 --dist worksteal
# The compiler's own folder has omp.h.
TIDY = clang-tidy -p build/main --quiet --extra-arg=-idirafter$(shell $(CXX) -print-file-name=include)

CXX_SOURCES := $(shell find include src bindings tests examples -regex '.*\.\(h\|cpp\|cuh\|cu\)')

# TensorFlow's binding is compiled at import, so the build has no command for it.
BUILT_SOURCES := $(filter-out bindings/tensorflow/%,$(filter %.cpp,$(CXX_SOURCES)))
TENSORFLOW_FLAGS = -std=c++20 -DNDEBUG -Iinclude -Ibindings \
  -isystem $(wildcard .venv/lib/*/site-packages/tensorflow/include)

MANYLINUX := $(CURDIR)/build/manylinux
MANYLINUX_CXX := $(MANYLINUX)/compiler/bin/x86_64-conda-linux-gnu-g++
# The C++ library of the oldest system comes first. The few functions that it lacks are linked in.
# conda's own specs would add its folder to every library's search path.
MANYLINUX_LDFLAGS := -Wl,--no-as-needed $(MANYLINUX)/runtime/lib/libstdc++.so.6 -static-libstdc++ \
  -Wl,--exclude-libs,ALL -specs=builtin.specs
NEWEST := build/newest/bin/python

.PHONY: demo test test-wheel setup build sanitize lint format wheel

demo: build
	ridgeline demo

test: setup lint sanitize
	$(CTEST) build/main
	$(PYTEST_TWICE)
	$(PYTEST_TWICE) tests/jax
	pytest tests/tensorflow

test-wheel: setup wheel build/newest.stamp
	pytest tests/wheel
	$(NEWEST) -m pip install --quiet --no-deps --force-reinstall dist/ridgeline-*.whl
	OMP_WAIT_POLICY=passive $(NEWEST) -m pytest --numprocesses 2 \
	  $(addprefix tests/python/,acceleration graphs profiler run_command) \
	  $(addprefix --ignore tests/python/acceleration/test_accelerate_,modern.py zoo.py) \
	  --ignore tests/python/profiler/test_profiler_trainers.py

setup: .venv/test.stamp build

# Incremental, so cheap enough to run every time. Files in groups are quicker only the first time.
build: .venv/build.stamp
	$(INSTALL_FOR_MACHINE)
	$(INSTALL) --no-build-isolation --editable . --config-settings=build-dir=build/main \
	  --config-settings=cmake.define.CMAKE_UNITY_BUILD=$(if $(CI),ON,OFF) \
	  --config-settings=cmake.define.RIDGELINE_TESTS=$(if $(wildcard .venv/test.stamp),ON,OFF) \
	  --config-settings=cmake.define.RIDGELINE_WERROR=$(if $(CI),ON,OFF)

# The core alone, as C++ users build it, but without CUDA. CI has time for only one simulator.
sanitize: .venv/build.stamp
	cmake -S . -B build/sanitized -G Ninja -DRIDGELINE_SANITIZE=ON -DRIDGELINE_TESTS=ON -DRIDGELINE_CUDA=OFF \
	  -DCMAKE_UNITY_BUILD=ON -DRIDGELINE_SIMULATOR=$(if $(CI),OFF,ON)
	cmake --build build/sanitized
	$(CTEST) build/sanitized

# clang-tidy needs a command for each file, so a build in groups is configured again.
lint: setup
	ruff check
	ruff format --check
	mypy
	clang-format --dry-run --Werror $(CXX_SOURCES)
	cmake --log-level=WARNING -DCMAKE_UNITY_BUILD=OFF build/main
	printf '%s\n' $(BUILT_SOURCES) | xargs -P "$$(nproc)" -n 1 $(TIDY)
	clang-tidy --quiet bindings/tensorflow/ops.cpp -- $(TENSORFLOW_FLAGS)

format: .venv/test.stamp
	ruff format
	clang-format -i $(CXX_SOURCES)

wheel: export CUDAARCHS ?= all
wheel: .venv/build.stamp build/manylinux.stamp
	$(INSTALL_FOR_MACHINE)
	rm -f build/wheel/*.whl dist/ridgeline-*.whl
	CXX=$(MANYLINUX_CXX) CUDAHOSTCXX=$(MANYLINUX_CXX) LDFLAGS='$(MANYLINUX_LDFLAGS)' \
	  .venv/bin/python -m pip wheel --no-build-isolation --no-deps --wheel-dir build/wheel . \
	  --config-settings=build-dir=build/wheel \
	  --config-settings=cmake.define.CMAKE_CUDA_ARCHITECTURES='$(CUDAARCHS)' \
	  --config-settings=cmake.define.RIDGELINE_WERROR=$(if $(CI),ON,OFF)
	auditwheel repair --plat manylinux_2_28_x86_64 --only-plat --exclude libtorch_cpu.so \
	  --wheel-dir dist build/wheel/*.whl

# GCC 7's C++ library is the newest that manylinux_2_28 allows.
build/manylinux.stamp:
	$(CONDA_CREATE) --prefix $(MANYLINUX)/compiler gxx_impl_linux-64=12 sysroot_linux-64=2.28
	$(CONDA_CREATE) --prefix $(MANYLINUX)/runtime libstdcxx-ng=7
	touch $@

build/newest.stamp: requirements/newest.txt
	$(CONDA_CREATE) --prefix $(CURDIR)/build/newest python=3.14 pip
	$(NEWEST) -m pip install --quiet --no-compile --requirement $<
	touch $@

.venv/bin/python:
	$(PYTHON) -m venv .venv

.venv/%.stamp: requirements/%.txt requirements/build.txt | .venv/bin/python
	$(INSTALL) --requirement $<
	touch $@

# The C++ tests are built if their stamp is there, so it must come first.
.NOTPARALLEL:
.PRECIOUS: .venv/%.stamp
