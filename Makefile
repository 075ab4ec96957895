ENV ?= PongNoFrameskip-v4
TARGET_SCORE ?= 18
OUT := runs/$(subst /,-,$(ENV))-$(shell date +%Y%m%d-%H%M%S)
BIN := .venv/bin
export PATH := $(CURDIR)/.venv/bin:$(PATH):$(CURDIR)/.venv/programs/bin
# The tests' packages are compiled as they are first imported, which is quicker than compiling all of them.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: train test test-slow test-cluster lint docs dashboard bench bench-gpu bench-atari5 chaos redis prometheus

train: .venv/installed redis
	$(BIN)/matinee train $(ENV) --target-score $(TARGET_SCORE) --out $(OUT) $(ARGS)
	$(BIN)/matinee eval $(OUT)

test: lint redis prometheus
	$(BIN)/pytest -n 3 --dist worksteal

test-slow: .venv/installed-dev redis prometheus
	$(BIN)/pytest -m slow --ignore tests/deploy/test_cluster.py

test-cluster: .venv/installed-dev redis
	$(BIN)/pytest -m slow tests/deploy/test_cluster.py

lint: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/installed-dev
	$(BIN)/python docs/generate_settings.py
	$(BIN)/python deploy/grafana/generate.py

dashboard:
	docker compose -f deploy/compose.yaml up

bench: .venv/installed redis
	$(BIN)/python benchmarks/peers.py $(ARGS)

bench-gpu: .venv/installed-dev redis
	$(BIN)/python benchmarks/gpu.py $(ARGS)

bench-atari5: .venv/installed-dev redis
	$(BIN)/python benchmarks/atari5.py $(ARGS)

chaos: .venv/installed redis
	$(BIN)/python benchmarks/chaos.py $(ARGS)

# Without Redis, training falls back to serial mode and says so; the tests fail.
redis:
	@deploy/install-program.sh redis-server redis-server redis || true

prometheus:
	@deploy/install-program.sh promtool prometheus prometheus

.venv/made: .python-version
	deploy/make-venv.sh .venv
	touch $@

.venv/installed: .venv/made pyproject.toml
	$(BIN)/python -m pip install --quiet -e .
	touch $@

.venv/installed-dev: .venv/made pyproject.toml
	$(BIN)/python -m pip install --quiet --no-compile -e ".[dev]"
	touch $@ .venv/installed
