.PHONY: mpi-check horovod-check

mpi-check: .venv/installed namespace-tools
	@$(call debian,mpirun,openmpi-bin)
	$(BIN)/python -m checks.mpi.check

horovod-check: .venv/installed namespace-tools build/horovod
	$(BIN)/python -m checks.mpi.gloo

# Only the launcher is needed, which is plain Python.
build/horovod: | .venv/installed
	HOROVOD_SKIP_COMPILE=1 $(BIN)/pip install --quiet --target $@ horovod==0.28.1
