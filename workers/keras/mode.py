"""The mode of one `fit`, and the learner that goes with it."""

from collections.abc import Callable
from typing import Any, NamedTuple

from heteps.errors import Unsupported
from heteps.optimizers.plain import AddDelta
from heteps.protocol.effects import Coroutine
from heteps.protocol.layout import Layout
from heteps.protocol.messages.training import Mode, ModelSignature
from heteps.workers.connection import Connection
from heteps.workers.keras import compatibility, variables
from heteps.workers.keras.backend import Backend, LocalStep, TrainStep
from heteps.workers.keras.callbacks import weight_reader
from heteps.workers.keras.gradient_learner import GradientLearner
from heteps.workers.keras.input_pipeline import InputPipeline
from heteps.workers.keras.learner import KerasLearner
from heteps.workers.keras.local_learner import LocalLearner
from heteps.workers.keras.sources import Source
from heteps.workers.keras.variables import SharedVariable
from heteps.workers.local.choice import TRIAL_STEPS, Requirement, choose


class ForServers(NamedTuple):
    """A model's step that leaves the update to the servers, and its variables with their rules there."""

    step: TrainStep
    shared: list[SharedVariable]


class ForLocal(NamedTuple):
    """A model's own step, and its variables with the rules of local mode."""

    step: LocalStep
    shared: list[SharedVariable]


def for_servers(backend: Backend, model: Any, source: Source, mode: Mode) -> ForServers:
    """Compile the step. It raises Unsupported if the servers cannot make its update."""
    compatibility.check_optimizer(model, mode.name)
    step = backend.compile(model, source)
    compatibility.check_built(model)
    optimizer = variables.inner_optimizer(model.optimizer)
    return ForServers(step, variables.of_model(model, optimizer, set(step.trained), step.written))


def for_local(backend: Backend, model: Any, source: Source, mode: Mode) -> ForLocal:
    step = backend.compile_local(model, source)
    compatibility.check_built(model)
    return ForLocal(step, variables.of_local_model(model, mode, step.trained, step.written))


def compile_for(
    backend: Backend, model: Any, source: Source, mode: Mode, has_tables: Callable[[], bool]
) -> tuple[ForServers | ForLocal, Requirement | None]:
    """The step for a mode. That of auto mode is for the servers, unless they cannot run it: then it says so."""
    if backend.only_local:
        return for_local(backend, model, source, mode), Requirement("local", backend.only_local)
    try:
        return (for_local if mode.name == "local" else for_servers)(backend, model, source, mode), None
    except Unsupported as refusal:
        if mode != Mode("auto") or has_tables():
            raise
        because = f"the servers cannot run {refusal.setting}"
    return for_local(backend, model, source, mode), Requirement("local", because)


def relied_on(model: Any, compiled: ForServers, callbacks: list[Any]) -> Requirement | None:
    """What a script would lose in local mode, if it has anything that async mode does otherwise."""
    optimizer = variables.inner_optimizer(model.optimizer)
    if compatibility.recomputes_weights(optimizer):
        return Requirement("async", f"{type(optimizer).__name__} computes the weights from its own state")
    if optimizer.use_ema:
        return Requirement("async", "use_ema is to average the job's weights")
    if reader := weight_reader(callbacks):
        return Requirement("async", f"{reader} may read the weights between steps")
    for index in sorted(compiled.step.written):
        weight, described, _ = compiled.shared[index]
        if described.rule == AddDelta() and weight.aggregation != "sum":
            return Requirement("async", f"the step changes {described.name}, which local mode would average")
    return None


def learner_for(
    backend: Backend,
    connection: Connection,
    model: Any,
    pipeline: InputPipeline,
    signature: ModelSignature,
    callbacks: list[Any],
) -> KerasLearner:
    """Compile the step, have the job choose its mode where that is "auto", and declare the model."""
    asked, source, trial = signature.mode, pipeline.source, None

    def has_tables() -> bool:
        return backend.uses_tables(connection, model.weights)

    compiled, required = compile_for(backend, model, source, asked, has_tables)
    if asked.name == "local" and has_tables():
        raise compatibility.tables_in_local_mode()
    if asked.name == "auto" and has_tables():
        required = Requirement("async", "the job has a heteps.Embedding")
    elif isinstance(compiled, ForServers) and asked.name == "auto":
        required, trial = relied_on(model, compiled, callbacks), compiled.step

    def time_step() -> Coroutine[float]:
        yield from ()
        return connection.unlocked(trial.time, TRIAL_STEPS) if trial else 0.0

    size = Layout([each.described for each in compiled.shared]).pushed_size
    signature.mode = connection.run(choose(connection.worker, asked, size, required, time_step))
    if isinstance(compiled, ForServers) and signature.mode.name == "local":
        compiled = for_local(backend, model, source, signature.mode)
    if connection.session.position.world_size > 1:
        compatibility.check_metrics_add_up(model, source)
    if isinstance(compiled, ForLocal):
        return LocalLearner(backend, connection, model, pipeline, signature, *compiled)
    return GradientLearner(backend, connection, model, pipeline, signature, *compiled)
