"""`fit` across the job: Keras's loop over epochs with its callbacks and History, on a worker or an evaluator."""

from contextlib import ExitStack, closing
from typing import Any, NoReturn

from heteps.protocol.messages.training import EpochSignature, Mode, ModelSignature
from heteps.workers.connection import Connection
from heteps.workers.evaluator import Evaluator, give_up
from heteps.workers.keras import compatibility, logs, private
from heteps.workers.keras.agreement import Waits
from heteps.workers.keras.arguments import FitArguments
from heteps.workers.keras.backend import Backend
from heteps.workers.keras.callbacks import Callbacks, is_writer, may_stop
from heteps.workers.keras.input_pipeline import InputPipeline
from heteps.workers.keras.mode import learner_for
from heteps.workers.keras.variables import refresh_normalization


def fit(backend: Backend, connection: Connection, mode: Mode, model: Any, arguments: FitArguments) -> Any:
    given = arguments.callbacks
    compatibility.check_compiled(model)
    compatibility.check_callbacks(given)
    compatibility.check_built(model)
    arguments.check()
    epochs = range(arguments.initial_epoch, arguments.epochs)

    def share_logs(found: dict[str, Any], validating: bool, wait: bool) -> dict[str, Any]:
        """Give every worker the chief's logs. The chief validates, and if it is lost meanwhile, the next one does.

        With no `wait` they all have the same already. Only one that came after the epoch's start can want more.
        """
        own: dict[str, Any] = {}

        def find() -> dict[str, Any]:
            if validating and not own:
                with pipeline.streams.own():
                    own.update(logs.plain(connection.unlocked(arguments.evaluate, model, callbacks=hooks.all)))
            return found | own

        if wait:
            shared = logs.for_callbacks(connection.run(connection.worker.share_logs(find)))
        else:
            connection.worker.fused += 1
            if validating and not connection.worker.exchange.replaying:
                with pipeline.streams.own():
                    own.update(logs.plain(arguments.evaluate(model, callbacks=hooks.all)))
            learner.agreement.unreported = found | own
            shared = logs.for_callbacks(found | own)
        if validating and not own:
            hooks.all.on_test_begin()
            hooks.all.on_test_end({name[4:]: value for name, value in shared.items() if name.startswith("val_")})
        return shared

    pipeline = InputPipeline(backend, connection, arguments)
    source = pipeline.source
    script = {
        "files": source.files and len(source.files),
        "examples": source.length,
        "shapes": None if source.nominal else [list(array.shape[1:]) for array in source.sample],
        "epochs": epochs.stop,
        "first_epoch": epochs.start,
    }
    signature = ModelSignature([], source.reference, mode, source.cut, script=script)
    with pipeline.streams.tracing():
        learner = learner_for(backend, connection, model, pipeline, signature, given)
    pipeline.check.compare(learner.state.chiefs_sample)
    hint = connection.session.position.rank == 0 and signature.mode.name != "local"
    compatibility.check_tables(model, given, trained=learner.state.tables.trained, hint=hint)
    hooks = Callbacks(given, model, connection, verbose=arguments.verbose, epochs=epochs.stop, steps=pipeline.steps)
    model.stop_training, epoch_logs = False, None
    with closing(pipeline), pipeline.streams.training(model.variables), ExitStack() as stack:
        for checkpoint in hooks.checkpoints:
            stack.enter_context(private.saving_within(checkpoint.writer, learner.whole_state))
        hooks.all.on_train_begin()
        for epoch in epochs:
            model.reset_metrics()
            hooks.on_epoch_begin(epoch)
            if given:
                learner.check_optimizer()
            validating, is_last = arguments.validates_after(epoch), epoch == epochs[-1]
            # `on_train_end` downloads the files that the chief has saved until then.
            for_callbacks = any(is_last or may_stop(callback) for callback in given)
            waits = Waits(bool(validating or given or logs.may_differ(model)), for_callbacks)
            terms = EpochSignature(None, epoch, epochs.stop, bool(arguments.shuffle))
            found, waits = learner.run_epoch(terms, hooks, waits)
            if given:  # one of them may save the model
                learner.state.fetch_slots()
            epoch_logs = share_logs(found, validating, waits.for_logs)
            hooks.all.on_epoch_end(epoch, epoch_logs)
            if waits.for_callbacks:
                learner.agreement.synchronize()
                if model.stop_training:
                    break
            else:
                learner.agreement.pass_over()
        if not (given and epochs):
            learner.state.fetch_slots()
        learner.finalize()
        hooks.all.on_train_end(epoch_logs)
    learner.agreement.synchronize()
    return model.history


def follow(backend: Backend, evaluator: Evaluator, model: Any, arguments: FitArguments) -> NoReturn:
    """`fit` on an evaluator: validate after each epoch of the job. Then exit, so the script sees no old weights."""
    if arguments.validation_data is None:
        give_up("`fit` has no validation_data, so there is nothing to evaluate.")
    arguments.evaluate(model, steps=1, verbose=0)  # builds a model that is not built yet
    callbacks = [callback for callback in arguments.callbacks if not is_writer(callback)]
    epochs = 0
    while True:
        epochs = evaluator.run(evaluator.worker.exchange.epochs(epochs + 1))
        values = evaluator.run(evaluator.worker.exchange.weights([tuple(weight.shape) for weight in model.weights]))
        model.set_weights([value.copy() for value in values])
        backend.attach_tables(evaluator, model)
        if refresh_normalization(model):
            model.test_function = None
        results = logs.plain(arguments.evaluate(model, callbacks=callbacks, verbose=0))
        shown = (f"{name}: {f'{v:.4f}' if isinstance(v, float) else v}" for name, v in results.items())
        print(f"After epoch {epochs}: {' - '.join(shown)}", flush=True)
