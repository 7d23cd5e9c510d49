PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL ?= $(BIN)/python -m pip install
SOURCES := pyproject.toml Cargo.toml Cargo.lock $(shell find rust_core/kernels rust_core/bindings -name '*.rs' -o -name Cargo.toml)

.PHONY: demo test test-rust test-python lint lint-python lint-rust

demo: $(VENV)/demo.installed
	$(BIN)/fedge demo

test: lint test-rust test-python

# --workspace resolves the same features as the extension's build, so that the two share every crate.
test-rust:
	cargo test --locked --release --workspace

test-python: $(VENV)/dev.installed
	$(BIN)/pytest -n auto --dist worksteal

lint: lint-python lint-rust

lint-python: $(VENV)/dev.installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/python -m mypy.stubtest fedge._core
	$(BIN)/lint-imports

# clippy links nothing, so CUSTOM_LIBFUZZER_PATH saves it from compiling libFuzzer.
lint-rust: | $(BIN)/python
	cargo fmt --check
	PYO3_PYTHON=$(abspath $(BIN)/python) cargo clippy --locked --release --all-targets -- -D warnings
	cd rust_core/fuzz && cargo fmt --check && CUSTOM_LIBFUZZER_PATH=/dev/null cargo clippy -- -D warnings

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "fedge needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/demo.installed: $(SOURCES) | $(BIN)/python
	$(INSTALL) --quiet --editable '.[demo]'
	touch $@

# torch is a download of several GB, so one that $(PYTHON) has already is put on the path, after our own packages.
$(VENV)/dev.installed: $(SOURCES) | $(BIN)/python
	$(PYTHON) -c 'import importlib.util as u, pathlib as p; s = u.find_spec("torch"); print(p.Path(s.origin).parents[1] if s else "")' \
		> "$$($(BIN)/python -c 'import site; print(site.getsitepackages()[0])')/torch.pth"
	$(INSTALL) --quiet --editable '.[dev]'
	touch $@ $(VENV)/demo.installed

include arm/arm.mk
