"""Options that several subcommands take."""

from pathlib import Path
from typing import Annotated

from typer import Option

from heteps import cluster
from heteps.cluster import MAX_REPLICAS, Cluster
from heteps.errors import HetepsError

ClusterFile = Annotated[Path | None, Option("--cluster", metavar="FILE", help="The job's groups, as YAML.")]
Servers = Annotated[int | None, Option(min=1, max=MAX_REPLICAS, metavar="N", help="So many equal servers (default 1).")]
Workers = Annotated[int | None, Option(min=1, max=MAX_REPLICAS, metavar="N", help="So many equal workers (default 1).")]
Timeout = Annotated[
    float | None, Option(metavar="SECONDS", help="How long a wait may last with no progress (default 300).")
]
Report = Annotated[Path | None, Option(metavar="FILE", help="Write the job's last status here, as JSON.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]


def chosen_cluster(file: Path | None, servers: int | None, workers: int | None) -> Cluster:
    if file and (servers or workers):
        raise HetepsError("--cluster already says how many members there are. Leave out --servers and --workers.")
    return cluster.load(file) if file else Cluster.of(servers or 1, workers or 1)
