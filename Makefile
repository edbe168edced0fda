PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
SEEDS ?= 200
STREAM_SEEDS ?= 20
SEED ?= 1
FAULTS ?= 1000
# More workers than cores, since a test mostly waits for its servers.
PYTEST := pytest --numprocesses 6 --dist loadgroup --no-loadscope-reorder
# The tests start Python hundreds of times, and each would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test test-fast test-extended test-oldest test-plain test-lowest test-installs test-services campaign stream-campaign chaos sabotage soak backpressure bench limits fan-out verify-scale reference lint format clean

install: $(INSTALLED)

$(INSTALLED): pyproject.toml setup.py $(shell find cdc connectors sinks -name "*.pyx" -o -name "*.pxi")
	$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Headrace needs Python 3.11 or later: make PYTHON=...")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[dev]'
	touch $@

demo: $(INSTALLED)
	$(BIN)/cdc demo

test: $(INSTALLED)
	$(BIN)/$(PYTEST) -m "not extended"

test-fast: $(INSTALLED)
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m "not servers"

# Fewer workers, since each of these keeps a core busy.
test-extended: $(INSTALLED)
	$(BIN)/$(PYTEST) --numprocesses 2 -m extended

test-oldest: $(INSTALLED)
	CDC_TEST_POSTGRES=14 $(BIN)/$(PYTEST)

test-plain: $(INSTALLED)
	CDC_PURE_PYTHON=1 $(BIN)/$(PYTEST)

# Each `>=` of the product's own dependencies becomes `==`.
test-lowest:
	$(PYTHON) -m venv --clear .venv-lowest
	sed -n '/^dependencies/,/^test/p' pyproject.toml | grep -oE '"[^"]+>=[0-9.]+' | sed -E 's/"|\[.*\]//g; s/>=/==/' > .venv-lowest/pins
	.venv-lowest/bin/python -m pip install --quiet --disable-pip-version-check --constraint .venv-lowest/pins --editable '.[test]'
	PATH=$$PATH:$(CURDIR)/$(BIN) .venv-lowest/bin/$(PYTEST)

test-installs: $(INSTALLED)
	$(BIN)/pytest --verbose tests/installs

# Without CDC_TEST_SERVERS, whose running servers would be used in place of these versions.
test-services: $(INSTALLED)
	$(BIN)/pytest --numprocesses 2 --dist loadgroup tests/services
	env -u CDC_TEST_SERVERS CDC_TEST_ELASTICSEARCH=9.2.0 CDC_TEST_CACHE=valkey \
		$(BIN)/$(PYTEST) -k "not opensearch" tests/sinks tests/elasticsearch tests/redis

campaign: $(INSTALLED)
	CDC_TEST_SEEDS=$(SEEDS) $(BIN)/pytest --numprocesses 4 tests/postgres/test_histories.py tests/documents/test_histories.py
	CDC_TEST_SEEDS=$(SEEDS) $(BIN)/pytest --numprocesses 4 tests/postgres/test_merge.py -k through_kills
	CDC_TEST_SEEDS=$(SEEDS) $(BIN)/pytest tests/redis/test_sharding.py -k crashes
	CDC_TEST_SEEDS=$(STREAM_SEEDS) $(BIN)/pytest --numprocesses 4 tests/verify/test_fast_paths.py
	CDC_TEST_SEEDS=$(SEEDS) $(BIN)/pytest --numprocesses 4 tests/documents/test_tracer.py tests/documents/test_sql_histories.py
	CDC_TEST_SEEDS=$(STREAM_SEEDS) $(BIN)/pytest tests/health/test_agreement.py -k random

stream-campaign: $(INSTALLED)
	CDC_TEST_SEEDS=$(STREAM_SEEDS) $(BIN)/pytest tests/flink/test_histories.py

chaos: $(INSTALLED)
	$(BIN)/python -m chaos campaign --seed $(SEED) --faults $(FAULTS)

sabotage soak backpressure: $(INSTALLED)
	$(BIN)/python -m chaos $@

bench: $(INSTALLED)
	$(BIN)/python -m benchmarks.bench --out docs/internals

limits: $(INSTALLED)
	$(BIN)/python -m benchmarks.limits

fan-out: $(INSTALLED)
	$(BIN)/python -m benchmarks.fan_out

verify-scale: $(INSTALLED)
	$(BIN)/python -m benchmarks.verify --rows 1000000
	$(BIN)/python -m benchmarks.verify --rows 10000000 --mode memory --stores document
	$(BIN)/python -m benchmarks.verify --rows 10000000 --mode all-drifted --stores document

reference: $(INSTALLED)
	$(BIN)/cdc schema > config/schema.json
	$(BIN)/cdc schema --markdown > docs/reference/settings.md

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy --strict

format: $(INSTALLED)
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

clean:
	rm -rf .venv .venv-lowest build *.egg-info .hypothesis .mypy_cache .pytest_cache .ruff_cache
	find cdc connectors sinks -name "*.so" -delete
