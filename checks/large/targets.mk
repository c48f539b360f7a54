.PHONY: large-check

# It needs 18 GiB of memory and 15 GiB of disk. ONLY names some of the cases, such as "socket copies".
large-check: .venv/installed
	$(BIN)/python -m checks.large.check $(ONLY)
