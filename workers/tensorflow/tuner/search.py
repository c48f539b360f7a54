"""The steps that keep the workers' tuners on one search. They use KerasTuner's private names, which a test lists."""

import functools
import math
import sys
from collections.abc import Callable
from typing import Any

import keras

from heteps.errors import HetepsError
from heteps.workers.client import Ranked
from heteps.workers.session import Session
from heteps.workers.tensorflow.tuner.project import Project

Method = Callable[..., Any]


class _StopOnDivergence(keras.callbacks.Callback):  # type: ignore[misc]
    """A callback that ends `fit` when the loss is not finite, which would otherwise end the job."""

    diverged = False

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        if not math.isfinite((logs or {}).get("loss", 0.0)):
            self.diverged = self.model.stop_training = True


class Search:
    """One worker's tuner, with the methods wrapped in which it could come to differ from the others.

    Each worker runs its own oracle, so that any of them can take over from the chief. It is told the chief's seed and
    each trial's values and result: a clock, an unseeded draw or another machine's rounding then changes nothing.
    """

    def __init__(self, tuner: Any, group: Ranked, session: Session, project: Project) -> None:
        self._tuner, self._oracle = tuner, tuner.oracle
        self._group, self._session, self._project = group, session, project
        self._verbose = self._oracle.verbose
        self._fatal: HetepsError | None = None
        self._divergence = _StopOnDivergence()
        self._oracle.seed, self._oracle._seed_state = group.broadcast((self._oracle.seed, self._oracle._seed_state))
        for owner, name, wrapper in (
            (self._oracle, "create_trial", self._create_trial),
            (tuner, "_try_run_and_update_trial", self._agree_on_result),
            (tuner, "_run_and_update_trial", self._note_fatal_error),
            (tuner, "_build_and_fit_model", self._fit),
            (tuner, "_build_hypermodel", self._build),
            (tuner, "load_model", self._load),
            (tuner, "search", self._search),
        ):
            setattr(owner, name, functools.partial(wrapper, getattr(owner, name)))

    def _search(self, search: Method, *args: Any, **kwargs: Any) -> Any:
        self._verbose = kwargs.get("verbose", self._verbose)
        result = search(*args, **kwargs)
        for trial in self._oracle.trials.values():  # this disk may lack those that the worker has replayed
            self._oracle._save_trial(trial)
        self._tuner.save()
        for best in self._oracle.get_best_trials(1):
            self._project.share(best.trial_id)
        return result

    def _create_trial(self, create: Method, tuner_id: str) -> Any:
        self._oracle.verbose = self._verbose if self._session.is_chief else 0
        trial = create(tuner_id)
        hyperparameters = trial.hyperparameters
        own = f"{trial.status} trial {trial.trial_id} of {sorted({each.name for each in hyperparameters.space})}"
        chiefs, hyperparameters.values = self._group.broadcast((own, hyperparameters.values))
        if own != chiefs:
            raise HetepsError(
                f"The workers' searches differ: the chief's tuner has {chiefs}, but that of {self._session.client.who} "
                f"has {own}. Give every worker the same tuner, with the same arguments and hyperparameters."
            )
        if trial.status == "RUNNING":
            self._oracle._record_values(trial)
        return trial

    def _agree_on_result(self, run: Method, trial: Any, *args: Any, **kwargs: Any) -> None:
        """A trial that has failed on any worker has failed on all. Otherwise the chief's metrics count."""
        self._fatal, self._divergence.diverged = None, False
        try:
            run(trial, *args, **kwargs)
        finally:
            if self._fatal:
                raise self._fatal from None
        if self._divergence.diverged:
            trial.status, trial.message = "INVALID", "The loss became NaN or infinite."
        own = trial.status == "COMPLETED", not self._session.is_chief, trial.status, trial.message
        try:
            results = self._group.gather((*own, trial.metrics.get_config()))
        except HetepsError as error:
            if trial.status == "COMPLETED":
                raise
            cause = trial.message.strip().splitlines()[-1]
            who = self._session.client.who
            raise HetepsError(f"Trial {trial.trial_id} has failed on {who}, with {cause}. {error}") from None
        *_, trial.status, trial.message, metrics = min(results, key=lambda result: result[:2])
        trial.metrics = type(trial.metrics).from_config(metrics)

    def _note_fatal_error(self, run: Method, *args: Any, **kwargs: Any) -> None:
        """A failed job or a refused setting ends the search. The tuner would take it for one trial's failure."""
        try:
            run(*args, **kwargs)
        except HetepsError as error:
            self._fatal = error
            raise sys.modules["keras_tuner"].errors.FatalError from None

    def _fit(self, fit: Method, trial: Any, *args: Any, callbacks: Any = (), **kwargs: Any) -> Any:
        for callback in callbacks:
            if type(callback).__name__ == "SaveBestEpoch":
                callback._save_model = functools.partial(self._save, trial.trial_id, callback)
        return fit(trial, *args, callbacks=[*callbacks, self._divergence], **kwargs)

    def _save(self, trial: str, callback: Any) -> None:
        self._project.save_weights(trial, callback.model.save_weights)

    def _build(self, build: Method, hyperparameters: Any) -> Any:
        """Hyperband goes on from an earlier trial's weights. Only the chief needs them, since `fit` spreads its own."""
        values = hyperparameters.values
        earlier = values.get("tuner/trial_id")
        if earlier is None or not self._project.lacks(earlier):
            return build(hyperparameters)
        if self._oracle.ongoing_trials and self._session.is_chief:
            self._project.require(earlier)
        del values["tuner/trial_id"]
        try:
            return build(hyperparameters)
        finally:
            values["tuner/trial_id"] = earlier

    def _load(self, load: Method, trial: Any) -> Any:
        self._project.require(trial.trial_id)
        return load(trial)
