"""The table of schedulers: how to detect each of them, and how to write a job for it."""

import os
import re
from collections.abc import Callable

from heteps.config import settings
from heteps.errors import HetepsError, suggestion
from heteps.schedulers import jobset, ranked, slurm, tf_config, tony
from heteps.schedulers.job_spec import JobSpec, Rendered
from heteps.schedulers.task import Environment, SchedulerTask

# Launchers nest, as mpirun does in a Slurm job or in a pod. The inner ones come first.
DETECTORS: dict[str, Callable[[Environment], SchedulerTask | None]] = {
    "torchrun": ranked.TORCHRUN.detect,
    "horovod": ranked.HOROVOD.detect,
    "mpi": ranked.OPEN_MPI.detect,
    "mpich": ranked.HYDRA.detect,
    "tony": tony.detect,
    "tf_config": tf_config.detect,
    "slurm": slurm.VARIABLES.detect,
    "jobset": jobset.detect,
}
KUBERNETES = {
    "jobset": jobset.render,
    "trainer": jobset.render_trainer,
    "tfjob": tf_config.render_tfjob,
    "jobs": jobset.render_jobs,
}
TARGETS: dict[str, Callable[[JobSpec], Rendered]] = {**KUBERNETES, "slurm": slurm.render, "tony": tony.render}
# How launchers name a task's rank, and the number of tasks.
_RANK = re.compile(r"(.*_)?RANK|MP_CHILD|AWS_BATCH_JOB_NODE_INDEX")
_SIZE = re.compile(r"(.*_)?(WORLD_SIZE|PMI_SIZE|JOB_SIZE|NAMESPACE_SIZE|MP_PROCS|JOB_NUM_NODES)")
_LONE_RANKS = ("PMIX_RANK", "PALS_RANKID", "ALPS_APP_PE", "PBS_VNODENUM")  # these need no number of tasks beside them


def unknown_rank(environment: Environment = os.environ) -> str | None:
    """A variable that looks like a rank among several tasks, for a process in which no scheduler is detected."""
    if environment.get(settings.ENGINE, "").strip().lower() == "none":
        return None
    sizes = {value for name, value in environment.items() if _SIZE.fullmatch(name)}
    ranks = [name for name in environment if name in _LONE_RANKS or (sizes and _RANK.fullmatch(name))]
    name = min(ranks, key=len) if ranks and sizes != {"1"} else None
    return name and f"{name}={environment[name]}"


def detect(environment: Environment = os.environ) -> SchedulerTask | None:
    """This process as a scheduler's task, if it is one. Members of `heteps run` inherit such variables, but are not."""
    chosen = environment.get(settings.ENGINE, "").strip().lower() or "auto"
    if chosen not in (choices := (*DETECTORS, "auto", "none")):
        raise HetepsError(f"{settings.ENGINE}={chosen} is not an engine. {suggestion(chosen, choices)}")
    if chosen == "none" or environment.get(settings.SUPERVISED):
        return None
    found = (read(environment) for name, read in DETECTORS.items() if chosen in (name, "auto"))
    task = next(filter(None, found), None)
    if task is None and chosen != "auto":
        raise HetepsError(f"{settings.ENGINE} is {chosen}, but that engine has not started this process. Unset it.")
    return task
