"""A TFJob, with one replica type for each group."""

from heteps.render import names, pods, typed
from heteps.render.job import Job, Part, Rendered
from heteps.render.manifests import Object


def tfjob(job: Job) -> Rendered:
    pods.check(job)
    types = _types("PS", job.servers) | _types("Worker", job.workers)
    typed.check_found(job, types, "TFJob")
    for name, part in types.items():
        pod = f"{job.cluster.name}-{name.lower()}-{part.group.replicas - 1}"
        names.check_length(pod, f"A pod of {part.where}", "the job's name")
    # The operator waits for the type `Worker` alone. If it then deleted pods, one might be the chief, saving the
    # model. So with more groups of workers it deletes none, and the servers exit by themselves.
    cleans = len(job.workers) == 1
    spec = {
        "successPolicy": "AllWorkers",
        "runPolicy": {"cleanPodPolicy": "Running" if cleans else "None"},
        "tfReplicaSpecs": {name: _replicas(job, part, cleans) for name, part in types.items()},
    }
    early = (
        f"TFJob reports success when {job.workers[0].where} has finished, which may be before the other workers have. "
        "JobSet waits for all."
    )
    made = {"apiVersion": "kubeflow.org/v1", "kind": "TFJob", "metadata": pods.metadata(job), "spec": spec}
    return pods.manifest(job, [made], [] if cleans else [early])


def _types(role: str, parts: list[Part]) -> dict[str, Part]:
    """The operator writes TF_CONFIG, and follows the job's state, only if the first of each role has the plain name."""
    return {f"{role}-{number}" if number else role: part for number, part in enumerate(parts)}


def _replicas(job: Job, part: Part, cleans: bool) -> Object:
    """Under `ExitCode` a pod that a signal has ended is made again, and an error of the script fails the job."""
    return {
        "replicas": part.group.replicas,
        "restartPolicy": "ExitCode" if job.outlives_a_server or not part.serves else "Never",
        "template": pods.template(job, part, "tensorflow", "tfjob-port", [], pods.LINGER if cleans else {}),
    }
