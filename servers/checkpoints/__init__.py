"""Checkpoints as files. docs/checkpoints.md states the format, which every later release must read."""

from heteps.servers.checkpoints.draft import Draft
from heteps.servers.checkpoints.folder import Folder
from heteps.servers.checkpoints.saved import Saved

__all__ = ["Draft", "Folder", "Saved"]
