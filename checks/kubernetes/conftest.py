import itertools
import os
import re
import signal
from contextlib import closing

import pytest

from checks.kubernetes import machines
from checks.kubernetes.control_plane import ControlPlane, Namespace
from checks.kubernetes.kubelet import Kubelet
from checks.kubernetes.operators import OPERATORS
from tests.render.rendering import crds

GPU = "nvidia.com/gpu"
# By name: labels, GPUs. The sample's cpu-node group must keep off the last two, and each GPU node is tainted.
NODES = {
    **{f"gpu-{number}": ({"accelerated": "yes", "generation": "9"}, 1) for number in range(3)},
    **{f"cpu-{number}": ({"accelerated": "no", "generation": "10"}, 0) for number in range(5)},
    "aged": ({"accelerated": "no", "generation": "3"}, 0),
    "unlabelled": ({"generation": "9"}, 0),
}
_numbers = itertools.count()


@pytest.fixture(scope="session", autouse=True)
def network():
    machines.make_network()
    if os.getpid() == 1:  # which gets no signal that it has not asked for
        signal.signal(signal.SIGTERM, signal.default_int_handler)


@pytest.fixture(scope="session")
def plane(tmp_path_factory):
    definitions = b"\n---\n".join(crds()).decode()
    with closing(ControlPlane(tmp_path_factory.mktemp("plane"))) as plane:
        plane.start()
        done = plane.shell(
            "kubectl create -f -; kubectl wait --for=condition=Established --timeout=3m crd --all", definitions
        )
        assert done.returncode == 0, done.stderr
        for name, (labels, gpus) in NODES.items():
            room = {"cpu": "64", "memory": "256Gi", "pods": "100", GPU: str(gpus)}
            node = {
                "metadata": {"name": name, "labels": labels | {"kubernetes.io/hostname": name}},
                "spec": {"taints": [{"key": GPU, "effect": "NoSchedule"}] if gpus else []},
                "status": {"capacity": room, "allocatable": room},
            }
            plane.call("POST", "/api/v1/nodes", node)
        yield plane


@pytest.fixture
def namespace(plane):
    return Namespace(plane, f"check-{next(_numbers)}")


class Training:
    """One job in a namespace of its own. `folder` is its checkpoints' volume."""

    def __init__(self, namespace, scratch):
        self.namespace, self.folder, self.kubelet = namespace, scratch / "saved", Kubelet(namespace, scratch)
        self.outcome = self._operator = None
        self.folder.mkdir()
        claim = {"namespace": namespace.name, "name": "lab-checkpoints"}
        spec = {"accessModes": ["ReadWriteMany"], "capacity": {"storage": "10Gi"}, "claimRef": claim}
        volume = {"metadata": {"name": namespace.name}, "spec": spec | {"hostPath": {"path": str(self.folder)}}}
        namespace.plane.call("POST", "/api/v1/persistentvolumes", volume)

    def submit(self, to, manifest):
        """As a user would: the commands at the head of the file, and then the file."""
        for line in (*re.findall(r"(?m)^#   (.*)", manifest), "kubectl apply --validate=strict -f -"):
            done = self.namespace.kubectl(line, manifest)
            assert (done.returncode, done.stderr) == (0, "")
        self._operator = OPERATORS[to]

    def until(self, found):
        """While the job goes on."""

        def step():
            assert not self._sync(), self.describe()
            return found()

        machines.until(step, self.describe)

    def finish(self):
        """Returns the outcome, once nothing of the job runs."""

        def phases():
            return {pod["status"]["phase"] for pod in self.namespace.all("pods").values()}

        machines.until(lambda: self._sync() and phases() <= {"Succeeded", "Failed"}, self.describe)
        return self.outcome

    def _sync(self):
        self.outcome = self.outcome or self._operator(self.namespace)
        self.kubelet.sync()
        return self.outcome

    @property
    def runs(self):
        return list(self.kubelet.runs.values())

    def pod_of(self, member):
        (uid,) = (uid for uid, run in self.kubelet.runs.items() if run.member == member and not run.reported)
        (name,) = (name for name, pod in self.namespace.all("pods").items() if pod["metadata"]["uid"] == uid)
        return name, self.kubelet.runs[uid]

    def describe(self):
        logs = (f"== {run.member}: {run.machine.code}\n{run.machine.log.read_text()[-1500:]}" for run in self.runs)
        return "\n".join([f"Outcome: {self.outcome}", self.namespace.kubectl("kubectl get jobs,pods").stdout, *logs])

    def close(self):
        self.kubelet.close()
        self.namespace.kubectl("kubectl delete jobs --all --wait=false; kubectl delete pods --all --force --wait=false")


@pytest.fixture
def training(namespace, tmp_path):
    with closing(Training(namespace, tmp_path)) as training:
        yield training
