# `make demo` and `make test` set up everything they need, in .venv and .tools.
PYTHON ?= python3
RANKS ?= 2

BIN := .venv/bin
GOLANGCI_LINT := .tools/golangci-lint
GOLANGCI_LINT_VERSION := 2.12.2
NATIVE_SOURCES := $(shell find cshim kernels pkg -type f ! -name '*_test.go') go.mod python/build_hook/native.py
C_SOURCES := $(filter %.c %.h %.cu %.cuh,$(NATIVE_SOURCES))

# go-nvml calls functions that its own header marks as deprecated.
export CGO_CFLAGS := -O2 -g -Wno-deprecated-declarations

.PHONY: demo test lint format test-go test-python go-caches prebuilt-linter wheel clean

demo: .venv/built
	$(BIN)/moego demo --ranks $(RANKS)

test: lint test-go test-python

lint: .venv/built $(GOLANGCI_LINT)
	$(GOLANGCI_LINT) run
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/clang-format --dry-run --Werror $(C_SOURCES)
	$(BIN)/mypy

format: .venv/built $(GOLANGCI_LINT)
	$(GOLANGCI_LINT) fmt
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(C_SOURCES)

# The Go tests compile every kernel with the NVRTC that PyTorch brings.
test-go: .venv/built
	MOEGO_NVRTC="$$($(BIN)/python -c 'from moego._native import find_nvrtc; print(find_nvrtc())')" go test -race -timeout 15m ./...

# Needs no Python, so it can run while PyTorch is downloaded.
go-caches: $(GOLANGCI_LINT)
	$(GOLANGCI_LINT) run ./pkg/... ./kernels/...
	go test -race -run '^$$' ./pkg/... ./kernels/...

test-python: .venv/built
	$(BIN)/pytest

wheel: $(BIN)/pip
	$(BIN)/pip wheel --no-deps --wheel-dir dist .

clean:
	rm -rf .venv .tools dist gen python/moego/*.so

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/built: pyproject.toml $(NATIVE_SOURCES) | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

$(GOLANGCI_LINT):
	GOBIN=$(CURDIR)/.tools go install github.com/golangci/golangci-lint/v2/cmd/golangci-lint@v$(GOLANGCI_LINT_VERSION)

# Saves the minutes that building it takes, where there is micromamba.
prebuilt-linter:
	micromamba create --yes --quiet --prefix $(CURDIR)/.tools/conda --channel conda-forge golangci-lint=$(GOLANGCI_LINT_VERSION)
	ln -sf conda/bin/golangci-lint $(GOLANGCI_LINT)
