"""The plan that a job would start with, made by the coordinator's own code for members that have not started."""

import os
from collections.abc import Sequence

from msgspec import structs

from heteps.config import settings
from heteps.config.job import JobConfig
from heteps.coordinator.leases.sizing import BatchSizer
from heteps.coordinator.membership.members import Member, Membership
from heteps.coordinator.placement.dense import FIRST_GPU
from heteps.coordinator.placement.plan import HeldRows, make_plan
from heteps.protocol.messages.members import MemberInfo
from heteps.protocol.messages.training import ModelSignature
from heteps.protocol.status import PlannedServer, PlanPreview, WorkerBatch
from heteps.tables.spec import Table


def preview(signature: ModelSignature, tables: Sequence[Table], config: JobConfig, machine_memory: int) -> PlanPreview:
    """The members are as `heteps run` would start them here: on one machine, with this process's environment."""
    cluster, membership = config.cluster, Membership(config.cluster)
    for name, group in cluster.server_members.items():
        device, blocks = FIRST_GPU if group.gpu else "cpu", settings.buffers({**os.environ, **group.env})
        info = MemberInfo("server", name, name, machine_memory=machine_memory, device=device, blocks=blocks)
        membership.add(Member(name, 0, info))
    for name in cluster.worker_members:
        membership.add(Member(name, 0, MemberInfo("worker", name, name)))
    sizer = BatchSizer(signature)
    sizer.admit(membership.groups())
    sizer.check()
    plan = make_plan(1, 0, signature, membership, config, HeldRows(tables))
    held, backups = plan.held(), {route.primary.name: route.backup.name for route in plan.routes if route.backup}
    return PlanPreview(
        name=cluster.name,
        reference_batch=signature.reference,
        servers=[
            PlannedServer(**structs.asdict(structs.replace(summary, bytes=held[name])), copy_on=backups.get(name))
            for name, summary in plan.summaries.items()
        ],
        workers=[WorkerBatch(name=name, batch_size=size) for name, size in sizer.sizes.items()],
    )
