"""A search's project folder, which the workers may or may not share.

Every worker writes it, so that each disk has the results, and replaces each file whole, so that a shared disk comes to
no harm. A worker that replays past trials does not have their weights, and writes none.
"""

import os
import secrets
from collections.abc import Callable
from contextlib import suppress

import tensorflow as tf

from heteps.errors import HetepsError
from heteps.protocol.values import MOST_VALUE_BYTES
from heteps.workers.client import Ranked
from heteps.workers.worker import Worker

_WEIGHTS = "checkpoint.weights.h5"
_BUILD = "build_config.json"  # which a model needs to load its weights
_VERSION = "checkpoint.version"  # the run and the collective at which they were saved
_REMOVALS = 1000
_files = tf.io.gfile


class Project:
    """The project folder as one worker sees it. Making one gives every worker what the chief's folder holds."""

    def __init__(self, group: Ranked, worker: Worker, folder: str, *, overwrite: bool) -> None:
        self.folder, self._group, self._worker = folder, group, worker
        self._token = secrets.token_hex(8)
        own = ({}, {}) if overwrite else self._contents()
        self.saved: dict[str, bytes]  # the state of an earlier search, by file
        self._versions: dict[str, bytes]  # of the right weights, by the trial's folder
        self._run, self.saved, self._versions = group.broadcast((self._token, *own))
        if overwrite:
            if not self.replaying:
                self._remove()
            group.gather(None)

    @property
    def replaying(self) -> bool:
        """Whether the job is ahead of this worker, whose model then lacks the weights that it had at this point."""
        return self._worker.exchange.replaying

    def write_state(self, path: str, text: str) -> None:
        """Write one of the tuner's JSON files. A worker that is behind leaves the newer state of the others alone."""
        if not self.replaying or os.path.basename(path) == _BUILD:
            self._write(os.path.relpath(path, self.folder), text.encode())

    def save_weights(self, trial: str, save: Callable[[str], None]) -> None:
        """Make the model's present weights the trial's. `save` writes them to a path."""
        name, number = f"trial_{trial}", self._worker.collectives
        self._versions[name] = version = f"{self._run} {number}".encode()
        if self.replaying:
            return
        save(partial := self._partial(f"{name}/{_WEIGHTS}"))
        run, _, other = self._version(name).decode().partition(" ")
        if run == self._run and int(other) >= number:  # another worker has been quicker
            _files.remove(partial)
        else:
            _files.rename(partial, self._path(f"{name}/{_WEIGHTS}"), overwrite=True)
            self._write(f"{name}/{_VERSION}", version)

    def lacks(self, trial: str) -> bool:
        """Whether the trial has weights, and this worker's disk does not hold them."""
        name = f"trial_{trial}"
        held = self._has(f"{name}/{_WEIGHTS}") and self._version(name)
        return name in self._versions and held != self._versions[name]

    def require(self, trial: str) -> None:
        if self.lacks(trial):
            raise HetepsError(
                f"{self._worker.session.client.who} does not have the weights of trial {trial} in {self.folder}, as it "
                "was not in the job when they were trained. Give the tuner a `directory` on a shared disk, or train "
                "a new model with `get_best_hyperparameters`."
            )

    def share(self, trial: str) -> None:
        """Send a trial's weights to the workers that lack them, if they are few enough. Every worker calls this."""
        names = [f"trial_{trial}/{name}" for name in (_BUILD, _WEIGHTS, _VERSION)]
        lacks, held = self.lacks(trial), [name for name in names if self._has(name)]
        offers = not lacks and sum(_files.stat(self._path(name)).length + 256 for name in held) < MOST_VALUE_BYTES
        workers = self._group.gather((lacks, offers and self._token))
        sender = next((token for _, token in workers if token), None)
        if sender and any(lacking for lacking, _ in workers):
            for files in self._group.gather({name: self._read(name) for name in held if sender == self._token}):
                for name, content in files.items() if lacks else ():
                    self._write(name, content)

    def _remove(self) -> None:
        """An attempt fails when another worker, which shares the disk, removes a file first."""
        for _ in range(_REMOVALS):
            with suppress(tf.errors.NotFoundError, tf.errors.FailedPreconditionError):
                _files.rmtree(self.folder)
            if not _files.exists(self.folder):
                return
        raise HetepsError(f"Cannot remove {self.folder} for overwrite=True. Remove it, or use another project_name.")

    def _path(self, name: str) -> str:
        return os.path.join(self.folder, name)

    def _contents(self) -> tuple[dict[str, bytes], dict[str, bytes]]:
        """This disk's files of the tuner's state, and the versions of its trials' weights."""
        names = [name.rstrip("/") for name in _files.listdir(self.folder)] if _files.isdir(self.folder) else []
        trials = [name for name in names if name.startswith("trial_")]
        states = [name for name in names if name.endswith(".json") and not name.startswith(".")]
        states += [f"{trial}/trial.json" for trial in trials if self._has(f"{trial}/trial.json")]
        versions = {trial: self._version(trial) for trial in trials if self._has(f"{trial}/{_WEIGHTS}")}
        return {name: self._read(name) for name in states}, versions

    def _has(self, name: str) -> bool:
        return bool(_files.exists(self._path(name)))

    def _version(self, trial_folder: str) -> bytes:
        """Empty for weights that were saved without heteps."""
        name = f"{trial_folder}/{_VERSION}"
        return self._read(name) if self._has(name) else b""

    def _read(self, name: str) -> bytes:
        with _files.GFile(self._path(name), "rb") as file:
            return bytes(file.read())

    def _partial(self, name: str) -> str:
        """A path of this worker's own, from which a file is renamed. It keeps the suffix that Keras asks for."""
        folder, base = os.path.split(self._path(name))
        _files.makedirs(folder)
        return os.path.join(folder, f".{self._token}.{base}")

    def _write(self, name: str, content: bytes) -> None:
        with _files.GFile(partial := self._partial(name), "wb") as file:
            file.write(content)
        _files.rename(partial, self._path(name), overwrite=True)
