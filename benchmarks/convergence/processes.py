"""The training of many trials at once, each in a process with one core."""

import multiprocessing
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed

from benchmarks.convergence.data import Folders
from benchmarks.convergence.training import train
from benchmarks.convergence.trial import Outcome, Trial

# With these, a trial gives the same result however many cores there are.
ENVIRONMENT = dict.fromkeys(["OMP_NUM_THREADS", "TF_NUM_INTEROP_THREADS", "TF_NUM_INTRAOP_THREADS"], "1")
ENVIRONMENT |= {"TF_ENABLE_ONEDNN_OPTS": "0", "TF_CPP_MIN_LOG_LEVEL": "3", "CUDA_VISIBLE_DEVICES": ""}
TRIALS_OF_A_PROCESS = 40  # TensorFlow does not give back all the memory of a model
TRIAL_SECONDS = 900  # far above what any takes


def train_all(trials: Sequence[Trial], folders: Folders, processes: int) -> Iterator[tuple[Trial, Outcome]]:
    """Each trial with its outcome, as it ends. The pool is made anew, since `max_tasks_per_child` can hang it."""
    os.environ.update(ENVIRONMENT)
    for start in range(0, len(trials), most := processes * TRIALS_OF_A_PROCESS):
        pool = ProcessPoolExecutor(processes, multiprocessing.get_context("spawn"))
        try:
            running = {pool.submit(train, trial, folders): trial for trial in trials[start : start + most]}
            for future in as_completed(running, TRIALS_OF_A_PROCESS * TRIAL_SECONDS):
                yield running[future], future.result()
        finally:
            for process in multiprocessing.active_children():
                process.terminate()
            pool.shutdown(cancel_futures=True)
