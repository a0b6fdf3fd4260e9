# Needs Python and make, on x86-64 Linux. Everything else is installed under .venvs/.
PYTHON ?= python3
UV_VERSION := 0.13.15
BIN := .venvs/train/bin
ENVS := train oldest llamafactory vllm official sglang
TRAINERS := axolotl swift unsloth rl compressor
READY := $(ENVS:%=.venvs/%/.ready) .venvs/programs/.ready .venvs/ollama-programs/.ready
LOCK := uv pip compile --quiet --python-version 3.11 --no-header --no-annotate --excludes requirements/excluded.txt
VLLM_LOCK := --overrides requirements/overrides.txt --excludes requirements/facts-excluded.txt
SGLANG_LOCK := --overrides requirements/overrides.txt --excludes requirements/sglang-excluded.txt
SUITE := pytest -m "not sweep" --numprocesses 2 --dist loadfile

# uv fetches the Python versions that it cannot find. Let it see pyenv's, and use pip's index settings.
empty :=
PYENV_BINS := $(wildcard $(or $(PYENV_ROOT),$(HOME)/.pyenv)/versions/3.1[013].*/bin)
export PATH := $(CURDIR)/.venvs/uv/bin:$(PATH)$(subst $(empty) ,,$(addprefix :,$(PYENV_BINS)))
ifdef PIP_FIND_LINKS
export UV_FIND_LINKS ?= $(PIP_FIND_LINKS)
endif
ifdef PIP_INDEX_URL
export UV_DEFAULT_INDEX ?= $(PIP_INDEX_URL)
endif
# Without cached bytecode, each start of vLLM takes a minute longer.
unexport PYTHONDONTWRITEBYTECODE
export HF_HUB_DISABLE_TELEMETRY := 1

.PHONY: test test-gpu sweep fuzz newest pythons quick lint demo bench docs picture lock facts facts-sglang forward

test:  ## Lint, types and every test
	$(MAKE) --no-print-directory --jobs 2 --output-sync lint $(READY)
	$(BIN)/$(SUITE)

test-gpu:  ## The tests for one NVIDIA GPU, with the packages that $(PYTHON) has. It installs nothing
	PYTHONPATH=$(CURDIR)/src$${PYTHONPATH:+:$$PYTHONPATH} $(PYTHON) -m pytest tests/devices -m gpu -rs

sweep: $(READY) $(TRAINERS:%=.venvs/%/.ready) .venvs/fastchat/.ready  ## The long comparisons that `test` leaves out
	$(BIN)/pytest -m sweep -rPsf --show-capture=stdout --numprocesses 2 --dist loadfile

fuzz: .venvs/train/.ready  ## Damage every parsed input many times, in 2 GB and 20 minutes
	FUZZ_ROUNDS=1000 prlimit --data=2000000000 timeout 20m $(BIN)/pytest tests/test_fuzz.py

newest: $(READY)  ## The tests on today's releases of the training stack, LLaMA-Factory and vLLM
	rm -rf .venvs/newest && mkdir .venvs/newest
	for name in train llamafactory official; do \
		case $$name in official) more="$(VLLM_LOCK)";; *) more="pyproject.toml requirements/common.in";; esac; \
		sed '/^-r/d; s/==.*//' requirements/$$name.in | $(LOCK) - $$more > .venvs/newest/$$name.txt && \
		tools/make_env.sh .venvs/newest/$$name .venvs/newest/$$name.txt || exit; \
		diff requirements/$$name.txt .venvs/newest/$$name.txt | grep '^>'; true; \
	done
	VENVS=.venvs/newest .venvs/newest/train/bin/$(SUITE)

pythons: .venvs/uv/.ready  ## The quick tests on the oldest and the newest Python, each with its newest libraries
	for version in 3.10 3.13; do \
		venv=.venvs/python$$version; uv venv --quiet --clear --python $$version $$venv || exit; \
		uv pip install --quiet --python $$venv --torch-backend cpu torch 2>/dev/null; \
		sed '/^-r\|deepspeed/d; s/==.*//' requirements/train.in | \
			uv pip install --quiet --python $$venv --editable . --requirements - || exit; \
		$$venv/bin/pytest -m "not slow" --numprocesses 2 --dist loadfile || exit; \
	done

quick: .venvs/train/.ready  ## The tests that need no ranks, server or network
	$(BIN)/pytest -m "not slow" --numprocesses 2 --dist loadfile

lint: .venvs/train/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

demo: .venvs/train/.ready .venvs/vllm/.ready  ## Train, verify, deploy and audit a real model
	$(BIN)/python -m examples.demo --vllm-python .venvs/vllm/bin/python

bench: .venvs/sglang/.ready .venvs/vllm/.ready .venvs/official/.ready .venvs/programs/.ready  ## The figures in docs/benchmarks.md
	HF_HUB_VERBOSITY=error $(BIN)/python -m benchmarks.saves
	HF_HUB_VERBOSITY=error $(BIN)/python -m benchmarks.fingerprint
	HF_HUB_VERBOSITY=error $(BIN)/python -m benchmarks.comparisons
	HF_HUB_VERBOSITY=error $(BIN)/python -m benchmarks.whole_run
	$(BIN)/python -m benchmarks.verify
	$(BIN)/python -m benchmarks.scale
	$(BIN)/python -m benchmarks.catches
	$(BIN)/python -m benchmarks.smoke
	HF_HUB_VERBOSITY=error $(BIN)/python -m benchmarks.production
	HF_HUB_VERBOSITY=error $(BIN)/python -m benchmarks.under_traffic
	$(BIN)/python -m benchmarks.repairs
	$(BIN)/python -m benchmarks.conversions
	HF_HUB_VERBOSITY=error $(BIN)/python -m benchmarks.exports

docs: .venvs/train/.ready  ## Write the rule reference and the manifest's schema from the source
	$(BIN)/python tools/write_docs.py

picture: .venvs/train/.ready  ## Draw the README's picture from a real run
	$(BIN)/python -m tools.picture docs/rescue.svg

lock: .venvs/uv/.ready  ## Pin requirements/*.txt from requirements/*.in
	for name in train oldest llamafactory vllm; do \
		$(LOCK) requirements/$$name.in pyproject.toml --output-file requirements/$$name.txt || exit; \
	done
	for name in $(TRAINERS); do \
		case $$name in rl) more="--overrides requirements/rl-overrides.txt";; *) more=;; esac; \
		$(LOCK) requirements/$$name.in pyproject.toml --output-file requirements/$$name.txt $$more \
			--excludes requirements/trainers-excluded.txt || exit; \
	done
	$(LOCK) requirements/fastchat.in --output-file requirements/fastchat.txt
	$(LOCK) requirements/official.in --output-file requirements/official.txt $(VLLM_LOCK)
	$(LOCK) requirements/sglang.in --output-file requirements/sglang.txt $(SGLANG_LOCK)

facts: .venvs/train/.ready  ## Record an official vLLM release: make facts [VLLM=0.35.0] [WITH=transformers==5.6.0]
	uv venv --quiet --clear --python 3.11 .venvs/facts
	uv pip install --quiet --python .venvs/facts vllm$(VLLM:%===%) $(WITH) \
		--overrides requirements/facts-overrides.txt --excludes requirements/facts-excluded.txt
	$(BIN)/servable-lora record --vllm-python .venvs/facts/bin/python --out src/servable_lora/engines/vllm/facts $(ONLY)

facts-sglang: .venvs/train/.ready  ## Record an official SGLang release: make facts-sglang [SGLANG=1.0.1]
	echo "sglang$(SGLANG:%===%)\ntriton" | $(LOCK) - $(SGLANG_LOCK) > .venvs/sglang-facts.txt
	tools/make_env.sh .venvs/sglang-facts .venvs/sglang-facts.txt
	$(BIN)/servable-lora record --sglang-python .venvs/sglang-facts/bin/python --out src/servable_lora/engines/sglang/facts $(ONLY)

forward: .venvs/train/.ready .venvs/official/.ready  ## Add what a forward pass shows to the newest record
	$(BIN)/python -m tools.facts.forward $(ONLY)

.venvs/uv/.ready:
	$(PYTHON) -m venv .venvs/uv
	.venvs/uv/bin/pip install --quiet uv==$(UV_VERSION)
	@touch $@

.venvs/programs/.ready: requirements/programs.txt .venvs/train/.ready
	$(BIN)/python tools/install_programs.py $< .venvs/programs
	@touch $@

# Ollama would load llama.cpp's libraries from a folder that the two share, and crash.
.venvs/ollama-programs/.ready: requirements/ollama.txt .venvs/train/.ready
	$(BIN)/python tools/install_programs.py $< .venvs/ollama-programs
	@touch $@

.venvs/%/.ready: requirements/%.txt pyproject.toml tools/make_env.sh .venvs/uv/.ready
	@tools/make_env.sh .venvs/$* $<
	@touch $@
