.PHONY: test-conformance
test-conformance: $(VENV)/.dev  ## Check the table in docs/engines.md on real llama.cpp and Ollama
	$(BIN)/pytest tests/system/conformance $(ARGS)
