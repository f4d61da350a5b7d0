# The first of these that runs and is 3.11 or 3.12. Choose another with `make PYTHON=...`.
IS_SUPPORTED := import sys; sys.exit(sys.version_info[:2] not in [(3, 11), (3, 12)])
PYTHON ?= $(or $(firstword $(foreach name,python3 python3.11 python3.12,\
	$(shell $(name) -c '$(IS_SUPPORTED)' 2>/dev/null && echo $(name)))),\
	$(if $(wildcard $(BIN)/python),$(BIN)/python,$(error Python 3.11 or 3.12 is needed)))
CONFIG ?= yamls/quickstart.yaml
BIN := .venv/bin
# A second environment has TRL and the newest PyTorch, and no Composer.
TRL_BIN := .venv-trl/bin
NEWEST_TRL := 1.20.0
PYTEST := pytest -q --numprocesses 2 --dist worksteal

export HF_UPDATE_DOWNLOAD_COUNTS := 0
# Without cached bytecode, every process spends most of a minute importing the stack.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install data train train-core test test-slow test-gpu lint pins

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --constraint constraints.txt \
		--editable '.[foundry,plot,dev]'
	touch $@

.venv-trl/installed: core/pyproject.toml constraints-trl.txt | install
	test -x $(TRL_BIN)/python || $(BIN)/uv venv --quiet --python $(BIN)/python .venv-trl
	$(BIN)/uv pip install --quiet --python $(TRL_BIN)/python --constraint constraints-trl.txt \
		--editable 'core[train]' trl liger-kernel tensorboard hypothesis pytest pytest-timeout pytest-xdist
	$(BIN)/uv pip install --quiet --python $(TRL_BIN)/python --target .venv-trl/newest --no-deps \
		trl==$(NEWEST_TRL)
	touch $@

data: output/data/text/index.json

output/data/text/index.json: scripts/make_data.py | install
	$(BIN)/python scripts/make_data.py output/data

train: install data
	$(BIN)/composer-masking train $(CONFIG)

# The same run on the Transformers Trainer, in an environment without Composer.
train-core: .venv-core/installed
	.venv-core/bin/python scripts/make_data.py output/data
	.venv-core/bin/composer-masking train $(CONFIG) train_loader.name=masked_finetuning

.venv-core/installed: core/pyproject.toml constraints-trl.txt
	test -x .venv-core/bin/python || $(PYTHON) -m venv .venv-core
	.venv-core/bin/python -m pip install --quiet uv
	.venv-core/bin/uv pip install --quiet --python .venv-core/bin/python \
		--constraint constraints-trl.txt --editable 'core[train]'
	touch $@

# Composer would pick a GPU, and half precision with it.
test test-slow: export CUDA_VISIBLE_DEVICES :=

test: install .venv-trl/installed
	$(BIN)/$(PYTEST)
	$(TRL_BIN)/$(PYTEST) tests

test-slow: install .venv-trl/installed
	$(BIN)/$(PYTEST) -m slow
	$(TRL_BIN)/$(PYTEST) -m slow tests
	PYTHONPATH=.venv-trl/newest $(TRL_BIN)/$(PYTEST) -m 'not gpu' tests/hosts/transformers/test_*.py

test-gpu: export HF_HUB_OFFLINE := 1
test-gpu: install
	@$(BIN)/python -c 'import sys, torch; torch.cuda.is_available() or sys.exit(\
		"PyTorch finds no CUDA device here, so nothing was tested. make test needs none.")'
	$(BIN)/pytest -q -m gpu
	mkdir -p output
	$(BIN)/python scripts/benchmark --synthetic 2048 --precision amp_bf16 --width 2048 --rows 16 \
		--rounds 5 --plot output/benchmark-gpu.png

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

pins: FREEZE := $(BIN)/uv pip freeze --quiet --exclude-editable --python
pins:
	echo '# The versions that the tests run against. Remake with `make pins`.' \
		| tee constraints.txt > constraints-trl.txt
	$(FREEZE) $(BIN)/python | grep -v '^pip==' >> constraints.txt
	$(FREEZE) $(TRL_BIN)/python >> constraints-trl.txt
