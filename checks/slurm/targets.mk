.PHONY: slurm-check

slurm-check: .venv/installed namespace-tools
	@$(call debian,slurmctld,slurm-wlm)
	$(BIN)/python -m checks.slurm.check
