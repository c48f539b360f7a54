"""The hook that puts a tuner with a heteps strategy under a `Search`. KerasTuner is imported only by the script."""

import functools
import inspect
import json
import os
import sys
import tempfile
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

from heteps.errors import Unsupported
from heteps.workers.client import Ranked
from heteps.workers.evaluator import Evaluator, give_up
from heteps.workers.imports import after_import
from heteps.workers.tensorflow.tuner.project import Project
from heteps.workers.tensorflow.tuner.search import Search

_PACKAGE = "keras_tuner"
_projects: "weakref.WeakValueDictionary[str, Project]" = weakref.WeakValueDictionary()  # by folder


@functools.cache
def route_tuners() -> None:
    """Wrap KerasTuner now, or when the script imports it. A tuner with no heteps strategy is not affected."""
    after_import(_PACKAGE, _wrap)


def _wrap(package: Any) -> None:
    utils = sys.modules.get(f"{_PACKAGE}.src.utils")  # where release 1.4 has it
    stock_init = package.Tuner.__init__

    @functools.wraps(stock_init)
    def init(*args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(stock_init).bind(*args, **kwargs)
        if not isinstance(call.arguments.get("distribution_strategy"), Ranked):
            return stock_init(*args, **kwargs)
        if not utils:
            raise Unsupported(f"KerasTuner {package.__version__}", "Install keras-tuner>=1.4.8,<1.5.")
        _start(stock_init, call)

    package.Tuner.__init__ = init
    if utils:
        vars(utils)["save_json"] = functools.partial(_save_json, utils.save_json)


def _save_json(stock: Callable[[str, Any], str], path: str, obj: Any) -> str:
    for folder, project in _projects.items():
        if os.fspath(path).startswith(os.path.join(folder, "")):
            project.write_state(path, text := json.dumps(obj))
            return text
    return stock(path, obj)


def _start(stock_init: Callable[..., None], call: inspect.BoundArguments) -> None:
    """Make the tuner in an empty folder, as another worker may be using the real one. It gets the chief's state."""
    given = call.arguments
    tuner, strategy, directory = given["self"], given["distribution_strategy"], given.get("directory") or "."
    connection, name = strategy._connection, given.get("project_name") or "untitled_project"
    if isinstance(connection, Evaluator):
        give_up("it does not follow a KerasTuner search.")
    if "KERASTUNER_ORACLE_IP" in os.environ:
        raise Unsupported("KERASTUNER_ORACLE_IP", "Unset it: all workers of a job train one trial at a time.")
    folder = os.path.join(str(directory), name)
    _projects[folder] = project = Project(strategy, connection.worker, folder, overwrite=bool(given.get("overwrite")))
    with tempfile.TemporaryDirectory(prefix="heteps-") as empty:
        given["directory"] = empty
        stock_init(*call.args, **call.kwargs)
        Search(tuner, strategy, connection.session, project)
        if f"{tuner.tuner_id}.json" in project.saved:
            for file, content in project.saved.items():
                (path := Path(empty, name, file)).parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content)
            if connection.session.is_chief:
                print(f"Reloading Tuner from {folder}")
            tuner.reload()
    tuner.directory = directory
    tuner.oracle._set_project_dir(directory, name)
