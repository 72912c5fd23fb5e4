PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
STUBS ?= proto
# The models are too small to gain from threads.
PARALLEL_TESTS := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

.PHONY: bench demo test test-slow test-full test-versions test-system test-gpu lint stubs stubs-check docs release constraints

demo: $(INSTALLED)
	$(BIN)/tunerd demo

test: $(INSTALLED)
	$(PARALLEL_TESTS)

test-slow: $(INSTALLED)
	$(PARALLEL_TESTS) -m 'slow and not full'

# All but the system tests, with the whole matrix that is too long for CI.
test-full: $(INSTALLED)
	$(PARALLEL_TESTS) -m 'not system'

# The oldest and the newest torch, each in its default build, which takes 6 GB.
test-versions:
	scripts/test-version python3.12 2.11.0
	scripts/test-version python3.11 2.14.1 0.29.1

# .ci/system-tools installs what these need. If something is missing, they fail.
test-system: $(INSTALLED)
	PATH="$$PATH:$(abspath .tools/bin)" $(PARALLEL_TESTS) -m system tests/system

# For a machine with a CUDA device.
test-gpu: $(INSTALLED)
	$(BIN)/python -m benchmarks.gpu
	TUNERD_TEST_DEVICE=cuda $(BIN)/pytest tests/end_to_end
	TUNERD_TEST_DEVICE=cuda $(BIN)/pytest -m '' tests/end_to_end/test_processes.py
	TUNERD_TEST_DEVICE=cuda $(BIN)/pytest -m '' tests/trainer/test_compilation.py

bench: $(INSTALLED)
	HF_HUB_OFFLINE=1 $(BIN)/python -m benchmarks.speed

lint: $(INSTALLED) stubs-check
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/buf lint proto
	$(BIN)/buf breaking proto --against tests/released/api.binpb
	$(BIN)/python -m scripts.reference --check

docs: $(INSTALLED)
	$(BIN)/python -m scripts.reference

# Records what users may rely on from now on. Nothing is dropped: `lint` and the tests see to that.
release: lint
	$(BIN)/python -m scripts.surface
	$(BIN)/buf build proto --exclude-source-info --as-file-descriptor-set --output tests/released/api.binpb

stubs: $(INSTALLED)
	PATH="$(abspath $(BIN)):$$PATH" python -m grpc_tools.protoc -I proto \
		--python_out=$(STUBS) --mypy_out=quiet:$(STUBS) proto/tunerd_proto/*/*.proto
	PATH="$(abspath $(BIN)):$$PATH" python -m grpc_tools.protoc -I proto \
		--grpc_python_out=$(STUBS) --mypy_grpc_out=quiet:$(STUBS) proto/tunerd_proto/v1/service.proto

stubs-check: $(INSTALLED)
	@fresh=$$(mktemp -d) && trap 'rm -r "$$fresh"' EXIT && $(MAKE) -s stubs STUBS="$$fresh" && \
	for stub in $$(cd "$$fresh" && find . -type f); do \
		cmp -s "$$fresh/$$stub" "proto/$$stub" || { echo "proto/$$stub is stale: run make stubs"; exit 1; }; \
	done

# Pins what is installed now. torch loses its build tag, so that each machine takes its own build.
constraints:
	$(BIN)/pip freeze --exclude-editable | sed 's/+.*//' > constraints.txt

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[server,bitsandbytes,demo,gcs,heic,s3,tensorboard,video,wandb,dev]'
	touch $@
