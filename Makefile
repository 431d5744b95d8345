PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
SUDO = $(if $(filter 0,$(shell id -u)),,sudo --preserve-env)
apt-install = dpkg -s $(1) >/dev/null 2>&1 || { \
  $(SUDO) apt-get update -qq && $(SUDO) apt-get install -y -qq --no-install-recommends $(1); }
# TGI's own client pins huggingface-hub below 1, so it stays out of the venv's resolution.
TEXT_GENERATION := $(VENV)/text-generation-client

.PHONY: run test test-fast test-slow lint lint-dockerfile test-conformance test-dialects test-vast test-vllm test-offload test-frameworks test-peft image-test deploy-test bench bench-bare bench-card bench-loading soak docs picture pins

run: $(VENV)/.runtime  ## Run test_input.json through handler.py on a real engine
	@$(BIN)/python handler.py

# Many tests wait on a child process, so more of them run at once than two cores would suggest.
test: lint $(TEXT_GENERATION)/.installed  ## Lint, type-check and test, on real llama.cpp and Ollama
	$(BIN)/pytest -n 5 --dist loadfile $(ARGS)

test-fast: $(TEXT_GENERATION)/.installed  ## Run the tests that need no real engine and few processes
	$(BIN)/pytest -n 4 --dist loadfile -m 'not (real or processes or slow or vllm or offload or frameworks or peft)' $(ARGS)

test-slow: $(VENV)/.dev  ## Run the tests that `make test` has no time for, such as Ollama's conformance
	$(BIN)/pytest -n 3 --dist loadfile -m slow $(ARGS)

lint: lint-dockerfile
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

lint-dockerfile: $(VENV)/.dev
	$(BIN)/hadolint Dockerfile

test-conformance: $(VENV)/.dev  ## Check the table in docs/engines.md on real llama.cpp and Ollama
	$(BIN)/pytest -m 'not vllm' tests/system/conformance $(ARGS)

test-dialects: $(TEXT_GENERATION)/.installed  ## Test `stoker serve` and the dialects alone
	$(BIN)/pytest tests/stoker/platforms/http tests/stoker/dialects $(ARGS)

test-vast: $(VENV)/.dev  ## Test the Vast.ai worker alone, also on Python 3.10 as Vast starts it
	$(BIN)/pytest tests/stoker/platforms/vast $(ARGS)

test-vllm: $(VENV)/.dev  ## Run the tests that need a real vLLM: a CPU build, or TEST_VLLM_COMMAND="vllm serve"
	$(BIN)/python -m tests.support.vllm
	$(BIN)/pytest -m vllm --timeout 1200 $(ARGS)

test-offload: $(VENV)/.dev  ## Offload a real model to Mesa's software GPU. Needs Debian or Ubuntu
	@$(call apt-install,mesa-vulkan-drivers)
	$(BIN)/pytest -m offload tests/system/test_starting.py $(ARGS)

test-frameworks: $(VENV)/.dev  ## Use the three models from LangChain and LlamaIndex, in an environment of their own
	$(PYTHON) -m venv $(VENV)/frameworks
	$(VENV)/frameworks/bin/python -m pip install --quiet -r tests/system/frameworks/requirements.txt
	$(BIN)/pytest -m frameworks tests/system/frameworks $(ARGS)

test-peft: $(VENV)/.dev  ## Compare converted adapters with the real peft, which gets an environment of its own
	$(PYTHON) -m venv $(VENV)/peft
	$(VENV)/peft/bin/python -m pip install --quiet --no-compile -r tests/system/peft/requirements.txt
	$(BIN)/pytest -m peft --timeout 1200 tests/system/peft $(ARGS)

image-test: $(VENV)/.dev  ## Build the Dockerfile on a local base and run it. Needs Debian or Ubuntu, root and 4 GB of disk (25 without overlay mounts)
	@$(call apt-install,buildah debootstrap netavark)
	$(if $(SUDO),$(SUDO) --set-home) $(BIN)/python -B -m pytest -p no:cacheprovider --timeout 1800 -v tests/system/image/built_image.py $(ARGS)

deploy-test: $(VENV)/.dev  ## Run `stoker deploy` with its workers in real containers, and time their start. Needs the same
	@$(call apt-install,buildah debootstrap netavark)
	$(if $(SUDO),$(SUDO) --set-home) $(BIN)/python -B -m pytest -p no:cacheprovider --timeout 1800 -s tests/system/image/deployed.py $(ARGS)

bench: $(VENV)/.dev  ## Measure the queue worker; ARGS=--help lists the options
	$(BIN)/python -m benchmarks.worker $(ARGS)

bench-bare: $(VENV)/.dev  ## Measure Stoker beside the bare engine. Needs Debian or Ubuntu, and FUSE
	@$(call apt-install,fuse3 libfuse2)
	$(BIN)/python -m pip install --quiet fusepy==3.0.1
	$(BIN)/python -m benchmarks.bare $(ARGS)

bench-card: $(VENV)/.dev  ## Measure the pool on a simulated GPU (needs Linux and gcc), or a real one with ARGS="--gpu MODEL"
	$(BIN)/python -m benchmarks.card $(ARGS)

bench-loading: $(VENV)/.dev  ## Measure swapping models and adapters, on real llama.cpp
	$(BIN)/python -m benchmarks.loading $(ARGS)

soak: $(VENV)/.dev  ## The fault campaign: 10,000 jobs, then 1,000 on real llama.cpp; ARGS=--sabotage shows that it can fail
	$(BIN)/python -m tests.system.soak.campaign $(ARGS)
	$(if $(findstring --sabotage,$(ARGS)),,$(BIN)/python -m tests.system.soak.real $(ARGS))

docs: $(VENV)/.runtime  ## Write the settings and command reference from the code
	$(BIN)/python -m scripts.reference

picture: $(VENV)/.dev  ## Draw the README's picture from the figures in docs/performance.md
	$(BIN)/python -m scripts.headline

# Vast installs its SDK on top of requirements.txt, so the runtime pins are cut from a resolution that holds it.
COMPILE = $(BIN)/uv pip compile --quiet --universal --python-version 3.10 --no-header --no-annotate pyproject.toml
# A deployed worker installs its packages at each cold start, so it leaves out all that it never imports.
WORKER_PINS := stoker/project/container/worker-requirements.txt
NOT_ON_A_WORKER := aiodns boto3 colorama cryptography fastapi inquirerpy openai paramiko prettytable py-cpuinfo \
  py-rattler rich rignore watchdog watchfiles
pins: $(VENV)/.dev  ## Resolve the requirements files again; ARGS=--upgrade moves every pin
	$(COMPILE) --all-extras --group dev --output-file requirements-dev.txt $(ARGS)
	$(COMPILE) --constraint requirements-dev.txt --output-file requirements.txt --upgrade
	printf '%s\n' $(NOT_ON_A_WORKER) | $(COMPILE) --constraint requirements.txt --excludes - \
	  --output-file $(WORKER_PINS) --upgrade
	grep '^uv==' requirements-dev.txt >> $(WORKER_PINS)

# The pins are complete, and Python compiles what it imports, which is a small part of them.
PINNED := --no-deps --no-compile
unexport PYTHONDONTWRITEBYTECODE

$(BIN)/python:
	@$(PYTHON) -m venv $(VENV) >&2

$(VENV)/.runtime: requirements.txt pyproject.toml | $(BIN)/python
	@echo "Installing Python packages into $(VENV)" >&2
	@$(BIN)/python -m pip install --quiet $(PINNED) -r requirements.txt -e . >&2
	@touch $@

# These pins include the runtime's. uv unpacks them in a tenth of pip's time.
$(VENV)/.dev: requirements-dev.txt pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet $(shell grep '^uv==' requirements-dev.txt)
	$(BIN)/uv pip install --quiet --system-certs --link-mode copy --python $(BIN)/python --no-deps -r requirements-dev.txt -e .
	@touch $(VENV)/.runtime $@

$(TEXT_GENERATION)/.installed: | $(VENV)/.dev
	$(BIN)/python -m pip install --quiet --no-deps --upgrade --target $(TEXT_GENERATION) text-generation==0.7.0
	@touch $@
