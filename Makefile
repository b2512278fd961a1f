# SHARED is a directory with the PyTorch baseline (peer/) and the reference data (data/).
SHARED ?= ../shared
# Every release target selects the whole workspace, so that all share one build of the dependencies.
RELEASE_FLAGS := --release --workspace --locked
TEST_FLAGS := $(RELEASE_FLAGS) --features tch,testing
CHECK_FLAGS := --workspace --exclude mcctl-backend-tch --locked --features testing
BIN := $(CURDIR)/target/release
CPU_ROOT := $(CURDIR)/target/cpu
ARCHIVE = $$(cat target/dist/latest)
# A Python interpreter with torch, NumPy, scikit-learn and the linters.
PYTHON := $(CURDIR)/.tools/checks/bin/python
SHARED_FLAG := --shared $(abspath $(SHARED))

# Only the test binaries need this: mcctl's binaries have an rpath.
check test verify bench: export LD_LIBRARY_PATH := $(CURDIR)/.tools/openblas$(LD_LIBRARY_PATH:%=:%)
verify bench: export PYTHONPATH := $(CURDIR)/deploy/gpu-bundle
# The system tests are mostly idle, so the thread count may exceed the core count.
test: export RUST_TEST_THREADS ?= 4

.PHONY: build setup demo check test-build test test-valgrind test-install test-git-install test-formats test-slurm \
	test-kubernetes dist checks lint verify bench gpu-bundle
.NOTPARALLEL:

build: setup
	cargo build $(RELEASE_FLAGS) --features tch

setup:
	deploy/setup
	mkdir -p "$(BIN)"
	ln -sfn "$$(realpath .tools/nats-server)" "$(BIN)/nats-server"

demo: build
	MCCTL_HOME="$(CURDIR)/target/demo/home" "$(BIN)/mcctl" run cli/presets/demo.toml --out "$(CURDIR)/target/demo/report"

# Fast incremental checks, without libtorch. TEST selects tests by name.
check:
	deploy/setup without-torch
	cargo fmt --all --check
	cargo clippy $(CHECK_FLAGS) --all-targets -- -D warnings
	cargo test $(CHECK_FLAGS) --exclude mcctl-system-tests --tests $(TEST)

# Replaces the worker in $(BIN) with one that has the `testing` feature, until the next `make build`.
test-build: setup
	cargo build $(TEST_FLAGS) --bins --tests

test: test-build
	deploy/setup browser
	cargo test $(TEST_FLAGS) --tests --no-fail-fast
	cargo test $(TEST_FLAGS) --doc

# valgrind hides AVX-512, so this covers the AVX2 kernels and emulated AMX.
test-valgrind: test-build
	valgrind --quiet --error-exitcode=1 $$(cargo test $(TEST_FLAGS) --lib --no-run 2>&1 | grep -o 'target/[^)]*backend_native[^)]*')

dist: setup
	deploy/setup patchelf
	cargo build $(RELEASE_FLAGS)
	install -D -t "$(CPU_ROOT)/bin" "$(BIN)/mcctl" "$(BIN)/mcctl-worker"
	cargo build $(RELEASE_FLAGS) --features tch
	mkdir -p target/dist
	deploy/dist/pack "$(BIN)" "$(CPU_ROOT)/bin/mcctl-worker" target/dist >target/dist/latest
	@echo "The archive is $(ARCHIVE)"

test-install: dist
	tests/install cargo "$(CPU_ROOT)"
	tests/install archive "$(ARCHIVE)"

# Compiles the workspace a second time, from a clone.
test-git-install: setup
	tests/install git target/git-install

test-formats: test-build checks
	tests/validate-shipped-files

# These two targets need root, to start a private cluster.
test-slurm: test-build
	tests/clusters/with-slurm

test-kubernetes: test-build
	tests/clusters/with-kubernetes

checks: setup
	deploy/setup checks

lint: checks
	cargo fmt --all --check
	git grep -lE '^#!/usr/bin/env bash' -- ':!*.rs' | xargs shellcheck --external-sources
	"$(PYTHON)" -m ruff check .
	"$(PYTHON)" -m ruff format --check .
	"$(PYTHON)" -m mypy
	cargo clippy $(TEST_FLAGS) --all-targets -- -D warnings

verify: build checks
	cargo build $(RELEASE_FLAGS) --features tch --examples
	"$(PYTHON)" tests/baseline/numerics.py verify $(SHARED_FLAG) --example "$(BIN)/examples/numerics"
	"$(PYTHON)" tests/baseline/recordings.py verify $(SHARED_FLAG)
	"$(PYTHON)" tests/baseline/verify.py $(SHARED_FLAG)

bench: build checks
	cargo build $(TEST_FLAGS) --examples
	"$(BIN)/examples/kernels"
	"$(BIN)/examples/op_counts"
	"$(PYTHON)" tests/baseline/speed.py $(SHARED_FLAG)
	"$(PYTHON)" tests/baseline/numerics.py bench $(SHARED_FLAG) --example "$(BIN)/examples/numerics"
	"$(PYTHON)" tests/baseline/recordings.py bench $(SHARED_FLAG)
	"$(PYTHON)" tests/baseline/commands.py
	"$(BIN)/examples/large_sweep"
	deploy/setup schedulers
	unshare --net --map-root-user sh -c 'ip link set lo up && "$(PYTHON)" tests/baseline/throughput.py'

# With `testing`, because `check --cpu` simulates a GPU.
gpu-bundle: setup
	cargo build $(TEST_FLAGS) --bins --example gpu_rates --example kernels
	deploy/gpu-bundle/pack target/gpu-bundle
