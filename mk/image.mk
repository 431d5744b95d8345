.PHONY: lint-dockerfile image-test

SUDO = $(if $(filter 0,$(shell id -u)),,sudo --preserve-env)

lint: lint-dockerfile

lint-dockerfile: $(VENV)/.dev
	$(BIN)/hadolint Dockerfile

image-test: $(VENV)/.dev  ## Build the Dockerfile on a local base and run it. Needs Debian or Ubuntu, and root
	@dpkg -s buildah debootstrap netavark >/dev/null 2>&1 || { \
	  $(SUDO) apt-get update -qq && $(SUDO) apt-get install -y -qq --no-install-recommends buildah debootstrap netavark; }
	$(if $(SUDO),$(SUDO) --set-home) $(BIN)/python -B -m pytest -p no:cacheprovider --timeout 1800 -v tests/system/image/built_image.py $(ARGS)
