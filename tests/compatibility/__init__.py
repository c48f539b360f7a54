"""Tests that what users have of a release keeps working: its names, its stored files and its results.

`released` holds what `record.py` got from commit 7501b2c, and `earlier` holds checkpoints from before it, which that
commit reads too. `adapters` holds what it got from commit 226227c, the first release for PyTorch and JAX.

All stand for users' files, so they are never written again. If a test here fails, change the product: keep the old
name, or convert the old file as it is read. These tests use only public entry points.
"""

from pathlib import Path

RELEASED = Path(__file__).with_name("released")
EARLIER = Path(__file__).with_name("earlier")
ADAPTERS = Path(__file__).with_name("adapters")
