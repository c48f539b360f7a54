"""The program of a worker: `python -m benchmarks.adapters.script CASE`. It takes a `Case` and prints an `Outcome`."""

import sys
from importlib import import_module

import msgspec

from benchmarks.adapters.cases import Case

if __name__ == "__main__":
    case = msgspec.json.decode(sys.argv[1], type=Case)
    print(msgspec.json.encode(import_module(f"benchmarks.adapters.{case.script}").run(case)).decode())
