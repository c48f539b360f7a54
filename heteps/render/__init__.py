"""`heteps render`: one job, written as what an engine takes. Nothing here talks to an engine."""

from collections.abc import Callable

from heteps.render.job import Job, Rendered
from heteps.render.jobset import jobset, trainer
from heteps.render.slurm import slurm
from heteps.render.tfjob import tfjob
from heteps.render.tony import tony

KUBERNETES: dict[str, Callable[[Job], Rendered]] = {"jobset": jobset, "trainer": trainer, "tfjob": tfjob}
TARGETS = KUBERNETES | {"slurm": slurm, "tony": tony}
