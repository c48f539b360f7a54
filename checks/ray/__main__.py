"""Run the scenarios in a network namespace that has only loopback: Ray runs any code that reaches its ports."""

import sys
from pathlib import Path

import pytest

from benchmarks.speed import isolation
from benchmarks.speed.errors import BenchmarkError

try:
    isolation.enter()
except BenchmarkError as error:
    sys.exit(str(error))
sys.exit(pytest.main([str(Path(__file__).with_name("scenarios.py")), "-v", "--durations=0", *sys.argv[1:]]))
