.PHONY: gpu-test gpu-bench gpu-compile
GPU_BIN := build/gpu/bin

# These two say why and succeed if there is no GPU.
gpu-test: build/gpu/installed
	$(GPU_BIN)/pytest tests/servers/stores/cuda/stores.py tests/servers/stores/cuda/jobs.py

gpu-bench: build/gpu/installed
	$(GPU_BIN)/python -m benchmarks.gpu

# The real numba-cuda and NVIDIA's compiler, over a stand-in for the driver. It needs a C compiler, and no GPU.
CAPABILITIES ?= 75 90
gpu-compile: build/gpu/installed
	for each in $(CAPABILITIES); do CAPABILITY=$$each $(GPU_BIN)/python -m pytest checks/gpu || exit; done

# The cuda extra is 0.8 GB and needs no TensorFlow, so it has an environment of its own.
build/gpu/installed: pyproject.toml
	$(PYTHON) -m venv build/gpu
	$(GPU_BIN)/pip install --quiet -e '.[cuda]' pytest pytest-timeout hypothesis
	touch $@
