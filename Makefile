# `make demo` and `make test` set up everything they need, in .venv, .venv-newest and .tools.
PYTHON ?= python3
RANKS ?= 2
WHEEL_TOOLS ?= .tools/wheel

BIN := .venv/bin
NEWEST_BIN := .venv-newest/bin
GOLANGCI_LINT := .tools/golangci-lint
GOLANGCI_LINT_VERSION := 2.12.2
NATIVE_SOURCES := $(shell find cshim kernels pkg -type f ! -name '*_test.go') go.mod python/build_hook/native.py \
	python/build_hook/padded_stacks.go.txt
C_SOURCES := $(filter %.c %.h %.cu %.cuh,$(NATIVE_SOURCES))

# The engines come without their dependencies, which are large and which their MoE layers do not import.
MEGATRON := megatron-core==0.21.0
TORCHTITAN := torchtitan==0.4.0 spmd_types==0.3.1 torch_remat==0.2.2
NEWEST_TORCH := torch==2.16.*

# torchtitan needs a later PyTorch than .venv has. The rest is a sample of every package.
NEWEST_TESTS := tests/engines/test_torchtitan.py tests/elastic/test_streams.py tests/exchange/test_completion.py \
	tests/exchange/test_round_trips.py tests/exchange/test_training.py tests/gemm/test_einsum.py \
	tests/gemm/test_results.py tests/indexer/test_argument_orders.py tests/layer/test_layer.py \
	tests/layer/test_gating.py tests/layer/test_keeping.py tests/layer/test_state.py tests/package/test_first_use.py \
	tests/package/test_tensor_kinds.py

# The sysroot's C library is the oldest that the wheel runs on. Python's headers are those of the oldest that is supported.
GLIBC := 2.28
WHEEL_PACKAGES := gcc_impl_linux-64=12.4 sysroot_linux-64=$(GLIBC) python=3.10 python-build auditwheel=6 patchelf
WHEEL_BIN := $(abspath $(WHEEL_TOOLS))/bin
WHEEL_PLATFORM := manylinux_$(subst .,_,$(GLIBC))_x86_64
WHEEL_STAGE := .tools/wheel-stage

# What another compiler and C library could break: linking, threads, signals and the CPU's kernels.
WHEEL_TESTS := tests/package/test_build.py tests/package/test_signals.py tests/exchange/test_round_trips.py \
	tests/gemm/test_results.py

# go-nvml calls functions that its own header marks as deprecated.
export CGO_CFLAGS := -O2 -g -Wno-deprecated-declarations

.PHONY: demo test lint format test-go test-python test-newest test-wheel go-caches prebuilt-linter wheel clean

demo: .venv/built
	$(BIN)/moego demo --ranks $(RANKS)

test: lint test-go test-python test-newest

lint: .venv/built $(GOLANGCI_LINT)
	$(GOLANGCI_LINT) run
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/clang-format --dry-run --Werror $(C_SOURCES)
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo

format: .venv/built $(GOLANGCI_LINT)
	$(GOLANGCI_LINT) fmt
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(C_SOURCES)

# The Go tests compile every kernel with the NVRTC that PyTorch brings.
test-go: .venv/built
	MOEGO_NVRTC="$$($(BIN)/python -c 'from moego._runtime.core import find_nvrtc; print(find_nvrtc())')" go test -race -timeout 15m ./...

# Needs no Python, so it can run while PyTorch is downloaded.
go-caches: $(GOLANGCI_LINT)
	$(GOLANGCI_LINT) run ./pkg/... ./kernels/...
	go test -race -run '^$$' ./pkg/... ./kernels/...

test-python: .venv/built .venv/megatron
	$(BIN)/pytest --ignore tests/engines/test_torchtitan.py

# The copy points the second environment at the same sources and native modules. Its bytecode is written on first use.
test-newest: .venv/built .venv-newest/installed
	cp -r .venv/lib/python*/site-packages/*moego* .venv-newest/lib/python*/site-packages
	env -u PYTHONDONTWRITEBYTECODE $(NEWEST_BIN)/pytest -p no:cacheprovider -k 'not size_hint' $(NEWEST_TESTS)

test-wheel: .venv/built wheel
	$(BIN)/pip install --quiet --no-deps --target $(WHEEL_STAGE)/installed dist/moego-*-$(WHEEL_PLATFORM).whl
	PYTHONPATH=$(abspath $(WHEEL_STAGE))/installed $(BIN)/pytest -p no:cacheprovider $(WHEEL_TESTS)

# `build` compiles a copy of the sources, so the checkout's native modules stay as they are.
# auditwheel gives the tag, and refuses a wheel that needs a later C library.
wheel: $(WHEEL_TOOLS)/installed
	rm -rf $(WHEEL_STAGE) dist/moego-*.whl
	CC=$(WHEEL_BIN)/x86_64-conda-linux-gnu-gcc $(WHEEL_BIN)/python -m build --outdir $(WHEEL_STAGE)
	PATH="$(WHEEL_BIN):$$PATH" auditwheel repair --plat $(WHEEL_PLATFORM) --only-plat --wheel-dir dist $(WHEEL_STAGE)/*.whl

clean:
	rm -rf .venv .venv-newest .tools dist gen python/moego/*.so

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/built: pyproject.toml $(NATIVE_SOURCES) | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

# Its only wheels are for Python 3.12 and later, but its MoE layer also runs on 3.11.
.venv/megatron: Makefile | .venv/built
	$(BIN)/pip install --quiet --no-deps --upgrade --only-binary :all: --python-version 3.12 --ignore-requires-python \
		--target .venv/lib/python*/site-packages $(MEGATRON)
	touch $@

.venv-newest/installed: Makefile
	$(PYTHON) -m venv .venv-newest
	$(NEWEST_BIN)/pip install --quiet --no-compile --no-cache-dir '$(NEWEST_TORCH)' numpy cuda-pathfinder tqdm \
		'pytest==9.*' 'pytest-timeout==2.*'
	$(NEWEST_BIN)/pip install --quiet --no-compile --no-deps $(TORCHTITAN)
	touch $@

# conda-forge's specs file would give all that gcc links an rpath into this folder.
$(WHEEL_TOOLS)/installed: Makefile
	micromamba create --yes --quiet --prefix $(abspath $(WHEEL_TOOLS)) --override-channels --channel conda-forge $(WHEEL_PACKAGES)
	rm $(WHEEL_TOOLS)/lib/gcc/*/*/specs
	touch $@

$(GOLANGCI_LINT):
	GOBIN=$(CURDIR)/.tools go install github.com/golangci/golangci-lint/v2/cmd/golangci-lint@v$(GOLANGCI_LINT_VERSION)

# Saves the minutes that building it takes, where there is micromamba.
prebuilt-linter:
	micromamba create --yes --quiet --prefix $(CURDIR)/.tools/conda --channel conda-forge golangci-lint=$(GOLANGCI_LINT_VERSION)
	ln -sf conda/bin/golangci-lint $(GOLANGCI_LINT)
