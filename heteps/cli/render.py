"""`heteps render`."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from heteps.cli import options
from heteps.errors import HetepsError, suggestion
from heteps.render import KUBERNETES, TARGETS
from heteps.render.job import Job
from heteps.render.pods import CHECKPOINTS


def render(
    script: Annotated[str, Argument(metavar="SCRIPT", help="The Python script, by its path where the workers run.")],
    to: Annotated[str, Option(metavar="|".join(TARGETS), help="What to write.")],
    arguments: Annotated[list[str] | None, Argument(metavar="[ARG]...", help="Passed to the script.")] = None,
    cluster: options.ClusterFile = None,
    servers: options.Servers = None,
    workers: options.Workers = None,
    image: Annotated[str | None, Option("--image", metavar="IMAGE", help="That holds heteps and the script.")] = None,
    checkpoint_dir: Annotated[
        Path | None, Option(metavar="DIR", help=f"Keep checkpoints here. On Kubernetes, {CHECKPOINTS} by default.")
    ] = None,
    checkpoint_claim: Annotated[
        str | None, Option(metavar="NAME", help="Kubernetes: the claim mounted there (default <name>-checkpoints).")
    ] = None,
    no_checkpoints: Annotated[bool, Option("--no-checkpoints", help="Kubernetes: mount no volume.")] = False,
    checkpoint_every: options.CheckpointEvery = None,
    copies: options.Copies = None,
    tls_secret: Annotated[
        str | None, Option(metavar="NAME", help="Kubernetes: a Secret with ca.crt, tls.crt and tls.key.")
    ] = None,
    silence: options.Silence = None,
    report: options.Report = None,
    timeout: options.Timeout = None,
) -> None:
    """Print the job as Kubernetes manifests, a Slurm batch script or a tony.xml."""
    target = to.lower()
    if target not in TARGETS:
        raise HetepsError(f"--to {to} is nothing that heteps can write. {suggestion(to, TARGETS)}")
    for flag, given in (("checkpoint-claim", checkpoint_claim), ("tls-secret", tls_secret)):
        if given is not None and target not in KUBERNETES:
            raise HetepsError(f"--{flag} is for Kubernetes, and means nothing to {target}. Leave it out.")
    for flag, value in (("dir", checkpoint_dir), ("claim", checkpoint_claim), ("every", checkpoint_every)):
        if no_checkpoints and value is not None:
            raise HetepsError(f"--no-checkpoints contradicts --checkpoint-{flag}. Keep one.")
    if target in KUBERNETES and not no_checkpoints:  # nothing else outlives a pod
        checkpoint_dir = checkpoint_dir or Path(CHECKPOINTS)
    if not script:
        raise HetepsError("The script's path is empty. Give the path of a Python file, after all options.")
    chosen = options.chosen_cluster(cluster, servers, workers)
    options.chosen_policy(chosen, timeout, silence, copies, checkpoint_dir, checkpoint_every)
    values = {"checkpoint-dir": checkpoint_dir, "checkpoint-every": checkpoint_every, "copies": copies}
    values |= {"silence": silence, "timeout": timeout, "report": report}
    flags = {flag: _text(value) for flag, value in values.items() if value is not None}
    job = Job(chosen, [script, *(arguments or [])], flags, image, checkpoint_claim, tls_secret)
    rendered = TARGETS[target](job)
    for remark in (*rendered.remarks, *job.not_shared()):
        print(f"heteps: {remark}", file=sys.stderr)
    sys.stdout.buffer.write(rendered.text.encode())


def _text(value: object) -> str:
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)
