.PHONY: bench soak

bench: $(VENV)/.dev  ## Measure the queue worker; ARGS=--help lists the options
	$(BIN)/python -m benchmarks.worker $(ARGS)

soak: $(VENV)/.dev  ## The fault campaign: 10,000 jobs; ARGS=--sabotage shows that it can fail
	$(BIN)/python -m tests.system.soak.campaign $(ARGS)
