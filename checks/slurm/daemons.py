"""A Slurm cluster inside the sandbox. It reads and writes nothing of a Slurm that the machine may have.

The components of a heterogeneous job do not share a node, so the one machine runs several node daemons.
"""

import os
import subprocess
from pathlib import Path

from checks.hosts import sandbox

_CONFIGURATION = """\
ClusterName=check
SlurmctldHost=base(127.0.0.1)
SlurmUser=root
AuthInfo=socket=/run/munge.socket
StateSaveLocation=/run/state
SlurmdSpoolDir=/run/spool/%n
SlurmctldPidFile=/run/slurmctld.pid
SlurmdPidFile=/run/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
DefMemPerCPU=512
SchedulerParameters=bf_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
MessageTimeout=60
NodeName=n[1-4] NodeHostname=base NodeAddr=127.0.0.1 Port=[7001-7004] CPUs=8 RealMemory=8192
PartitionName=all Nodes=ALL Default=YES
"""


def start(home: Path) -> None:
    """The daemons end with the sandbox."""
    # Slurm resolves no name while 127.0.0.1 is the machine's only address.
    sandbox.run("ip", "address", "add", "127.0.0.2/8", "dev", "lo")
    sandbox.run("mount", "-t", "tmpfs", "-o", "mode=755", "run", "/run")
    for folder in ("state", "spool"):
        Path("/run", folder).mkdir()
    Path("/run/slurm.conf").write_text(_CONFIGURATION)
    os.environ["SLURM_CONF"] = "/run/slurm.conf"
    sandbox.run("mungekey", "--create", "--keyfile=/run/munge.key")
    files = [f"--{kind}-file=/run/munge.{kind}" for kind in ("key", "log", "pid", "seed")]
    sandbox.run("munged", "--socket=/run/munge.socket", *files)
    commands = [["slurmctld"], *(["slurmd", "-N", f"n{number}"] for number in range(1, 5))]
    logs = [home / f"{command[-1]}.log" for command in commands]
    daemons = []
    for command, log in zip(commands, logs, strict=True):
        with log.open("wb") as output:
            daemons.append(subprocess.Popen([*command, "-D"], stdout=output, stderr=output))

    def idle() -> bool:
        if any(daemon.poll() is not None for daemon in daemons):
            sandbox.fail("Slurm cannot start here.\n" + "".join(log.read_text()[-3000:] for log in logs))
        return subprocess.run(["sinfo", "-ho", "%t"], capture_output=True, timeout=120).stdout.strip() == b"idle"

    sandbox.until(idle, "Slurm's node to be ready")
