.PHONY: monitoring-check

monitoring-check: .venv/installed namespace-tools
	$(BIN)/python -m checks.monitoring.check
