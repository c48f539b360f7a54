"""For the engines that tell a task only its type and index, from which it must find its group again."""

from collections.abc import Mapping

from heteps.engines.typed import Typed
from heteps.errors import HetepsError
from heteps.render.job import Job, Part


def check_found(job: Job, types: Mapping[str, Part], engine: str) -> None:
    """A group that is named like another group's type would get that one's machines."""
    peers = {kind.lower(): dict.fromkeys(range(part.group.replicas), "") for kind, part in types.items()}
    for kind, part in types.items():
        try:
            found = Typed(engine, kind.lower(), 0, peers, set()).member(job.cluster)
        except HetepsError:
            found = None
        if found != f"{part.name}-0":
            raise HetepsError(
                f"{part.where} would be the type {kind} of {engine}, but its tasks could not tell that from the "
                f"groups' names. Use names that do not look like these types: {', '.join(types)}."
            )
