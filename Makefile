PYTHON ?= python3
UV := .tools/bin/uv
BIN := .venv/bin
SOURCES := $(shell find crates/tensorhop crates/tensorhop-python -name '*.rs' -o -name Cargo.toml) Cargo.lock
NATIVE := python/tensorhop/_native.abi3.so

# The tests start thousands of interpreters, and each would compile its imports again.
unexport PYTHONDONTWRITEBYTECODE

# The releases of PyTorch, besides the pinned one, whose storages tensorhop writes to directly.
TORCH_VERSIONS := 2.6.0 2.7.1 2.8.0 2.9.1 2.10.0 2.11.0 2.12.0 2.12.1 2.13.0 2.14.0 2.14.1 2.15.0
TORCH_TESTS := tests/pytorch/test_fast_path.py tests/pytorch/test_races.py::test_a_change_at_any_call_into_pytorch \
	tests/pytorch/test_races.py::test_a_tensor_comes_back_while_another_thread_frees_its_storage \
	tests/pytorch/test_untested.py::test_the_fast_path_is_on_for_the_versions_that_the_tests_run_on \
	tests/drop_in/test_kinds.py::test_each_kind_goes_alone \
	tests/drop_in/test_sharing.py::test_resizing_works_and_harms_no_other_process \
	tests/drop_in/test_sharing.py::test_an_export_from_before_the_move_does_not_dangle \
	tests/queues/test_tensors.py::test_a_move_frees_the_old_memory_unless_a_view_of_it_was_exported
TEST_TOOLS := cloudpickle hypothesis numpy psutil pytest pytest-timeout pytest-xdist rich
# Its default start method is a fork server.
NEWEST_PYTHON ?= >=3.14,<3.16
WITHOUT_TORCH := $(shell grep -L torch tests/drop_in/test_*.py)

.PHONY: demo test test-rust test-python test-gpu test-oldest test-newest test-matrix test-released test-install test-cpython test-libraries lint lint-rust lint-python bench bench-gpu bench-libraries soak wheel lock

## The main job, with NumPy alone or with the torch and the GPU that this machine has.
demo: $(UV)
	$(UV) venv -q --allow-existing --system-site-packages -p $(PYTHON) .venv-demo
	.venv-demo/bin/python -c 'import numpy' 2>/dev/null || $(UV) pip install -q -p .venv-demo numpy
	$(UV) pip install -q -p .venv-demo --reinstall-package tensorhop .
	.venv-demo/bin/python examples/demo.py

## The Rust and Python tests. CONTRIBUTING.md lists the further suites.
test: test-rust test-python

test-rust:
	cargo test --locked -p tensorhop --all-features
	RUSTFLAGS='--cfg loom' cargo test --locked -p tensorhop --lib --target-dir target/loom models

test-python: $(NATIVE)
	$(BIN)/pytest -n 2 -m 'not alone'

test-gpu: $(NATIVE)
	$(BIN)/pytest -m gpu

## The tests that PyTorch's version bears on, or those that TESTS names, on the oldest supported one.
test-oldest: TESTS ?= tests/drop_in tests/queues/test_tensors.py tests/pytorch $(WITHOUT_TORCH:%=--ignore=%)
test-oldest: $(NATIVE) .venv-oldest/installed
	PYTHONPATH=$(CURDIR)/python .venv-oldest/bin/pytest -n 2 -m 'not alone' $(TESTS)

## The drop-in's tests that need no PyTorch, and those of the patches, on the newest Python.
test-newest: $(NATIVE) .venv-newest/installed
	PYTHONPATH=$(CURDIR)/python .venv-newest/bin/python -m pytest -n 2 $(WITHOUT_TORCH) tests/install/test_patches.py

## The tests of moving and resizing storages, on each release between the oldest and the pinned one.
## They take turns in one environment, and stay out of the cache, since each is several GB.
test-matrix: $(NATIVE)
	$(UV) venv -q --allow-existing -p $(PYTHON) .venv-torch
	for version in $(wordlist 2,$(words $(TORCH_VERSIONS)),$(TORCH_VERSIONS)); do \
		echo "== PyTorch $$version" && \
		$(UV) pip install -q --exact --no-cache -p .venv-torch torch==$$version $(TEST_TOOLS) && \
		PYTHONPATH=$(CURDIR)/python .venv-torch/bin/pytest -q $(TORCH_TESTS) || exit; \
	done

## The latest release's names, manual and examples, on today's package and crate. It needs the git history.
test-released: $(NATIVE)
	$(BIN)/python .ci/released.py

## Each way of installing the last commit, outside the checkout.
test-install:
	PYTHON=$(PYTHON) .ci/install

## CPython's own tests of multiprocessing and concurrent.futures, under `tensorhop run`.
## PYTHON chooses the interpreter, and SUITES some of the suites: see docs/internals/cpython.md.
test-cpython: $(NATIVE)
	$(UV) venv -q --clear -p $(PYTHON) .venv-cpython
	$(UV) pip install -q -p .venv-cpython/bin/python -c requirements-dev.txt cloudpickle rich
	PYTHONPATH=$(CURDIR)/python .venv-cpython/bin/python tests/cpython/run.py $(SUITES)

## Programs on Lightning, Hugging Face, Gymnasium and others, with tensorhop and without.
test-libraries: $(NATIVE) .venv-libraries/installed
	PYTHONPATH=$(CURDIR)/python .venv-libraries/bin/pytest tests/libraries

lint: lint-rust lint-python

lint-rust:
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets --all-features -- -D warnings
	for crate in fuzz benches/rust; do \
		cargo fmt --manifest-path $$crate/Cargo.toml --check && \
		cargo clippy --manifest-path $$crate/Cargo.toml --target-dir target -- -D warnings || exit; \
	done

lint-python: .venv/installed
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy

## The figures of docs/performance.md. Run it on a quiet machine.
bench: $(NATIVE)
	$(BIN)/tensorhop bench
	$(BIN)/python benches/report.py
	$(BIN)/python benches/programs.py
	$(BIN)/python benches/first_message.py
	$(BIN)/python benches/fork.py
	$(BIN)/python benches/resources.py
	$(BIN)/python benches/scale.py
	$(BIN)/python benches/frozen.py
	$(BIN)/python benches/topic.py
	$(BIN)/python benches/store.py
	$(BIN)/python benches/service.py
	$(BIN)/python benches/operations.py
	cargo run -q --locked --release --manifest-path benches/rust/Cargo.toml

## Those that need a GPU, with 40 GiB free.
bench-gpu: $(NATIVE)
	$(BIN)/python benches/loader.py
	$(BIN)/python benches/loader.py --train
	$(BIN)/python benches/weights.py
	$(BIN)/python benches/restart.py
	$(BIN)/tensorhop bench --device cuda

## The same libraries' speed, with tensorhop and without. Run it on a quiet machine.
bench-libraries: $(NATIVE) .venv-libraries/installed
	PYTHONPATH=$(CURDIR)/python .venv-libraries/bin/python benches/libraries.py
	PYTHONPATH=$(CURDIR)/python .venv-libraries/bin/python benches/start.py

## 10,000 kills each of the users of a queue, of locks, of a pool, of a topic, of a store, of a service and of templates.
soak: $(NATIVE)
	for name in soak soak_locks soak_pool soak_topic soak_store soak_service soak_start; do $(BIN)/python tests/soaks/$$name.py || exit; done

lock: $(UV)
	$(UV) pip compile -q --universal --python-version 3.11 --no-header --no-annotate requirements-dev.in -o requirements-dev.txt
	$(UV) pip compile -q --universal --python-version 3.11 --no-header --no-annotate requirements-libraries.in -o requirements-libraries.txt

$(NATIVE): .venv/installed $(SOURCES)
	PATH=$(CURDIR)/.tools/bin:$$PATH VIRTUAL_ENV=$(CURDIR)/.venv $(BIN)/maturin develop -q --release --uv
	touch $@

.venv/installed: requirements-dev.txt | $(UV)
	$(UV) venv -q --allow-existing -p $(PYTHON) .venv
	$(UV) pip sync -q -p .venv $<
	touch $@

.venv-oldest/installed: Makefile | $(UV)
	$(UV) venv -q --allow-existing -p $(PYTHON) .venv-oldest
	$(UV) pip install -q -p .venv-oldest torch==$(firstword $(TORCH_VERSIONS)) $(TEST_TOOLS)
	touch $@

# conda-forge's Python is the better test, since it lacks some of `os`. uv can fetch another.
.venv-newest/installed: Makefile | $(UV)
ifneq ($(shell command -v micromamba),)
	micromamba create -q -y --no-pyc -c conda-forge -p $(CURDIR)/.venv-newest 'python$(NEWEST_PYTHON)'
else
	$(UV) venv -q --clear -p '$(NEWEST_PYTHON)' .venv-newest
endif
	$(UV) pip install -q -p .venv-newest/bin/python gevent $(TEST_TOOLS)
	touch $@

.venv-libraries/installed: requirements-libraries.txt | $(UV)
	$(UV) venv -q --allow-existing -p $(PYTHON) .venv-libraries
	$(UV) pip sync -q -p .venv-libraries $<
	touch $@

$(UV):
	$(PYTHON) -m venv .tools
	.tools/bin/pip install -q 'uv>=0.9,<1'

include machines.mk
