"""The one error that the benchmark reports without a traceback."""


class BenchmarkError(Exception):
    """A measurement could not be made, or cannot be trusted."""
