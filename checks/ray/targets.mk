.PHONY: ray-check

# ONLY names some of the scenarios, as pytest's -k does.
ray-check: .venv/installed
	$(BIN)/python -c 'import ray' 2>/dev/null || $(BIN)/pip install --quiet -e '.[ray]'
	$(BIN)/python -m checks.ray $(if $(ONLY),-k '$(ONLY)')
