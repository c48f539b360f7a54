# An image for `heteps render`, with heteps and two examples. Build yours from it, and copy your script to /app.
FROM python:3.11-slim AS build
# Such as "torch" or "tensorflow,cuda"; or empty, for the NumPy client alone.
ARG EXTRAS=tensorflow
WORKDIR /source
COPY pyproject.toml README.md ./
COPY heteps heteps
COPY optimizers optimizers
COPY servers servers
COPY workers workers
RUN python -m venv /opt/heteps && /opt/heteps/bin/pip install --no-cache-dir ".${EXTRAS:+[$EXTRAS]}"

FROM python:3.11-slim
COPY --from=build /opt/heteps /opt/heteps
# Servers cache their compiled kernels, and cannot write beside the installed code.
ENV PATH=/opt/heteps/bin:$PATH NUMBA_CACHE_DIR=/tmp/numba
RUN useradd --create-home --uid 1000 heteps && install -d -o heteps /app
COPY examples/lab.yaml examples/numpy_client.py examples/fashion_mnist.py /app/examples/
USER 1000
WORKDIR /app
CMD ["heteps", "--help"]
