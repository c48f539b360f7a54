"""A PyTorch or JAX script that counts its examples: `counting_loops.py torch|jax FOLDER [DISASTER...]`.

It imports nothing of the tests, and cannot import TensorFlow or Keras. Disasters happen once each, in turn: `worker`
kills a worker in the second epoch, `server` a server in the third, and `job` everything in the fourth.
"""

import json
import os
import signal
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import psutil

SCRIPT, FRAMEWORKS = __file__, ("torch", "jax")
EXAMPLES, BATCH, EPOCHS = 400, 8, 5
STEPS = EPOCHS * EXAMPLES // BATCH
_AT = {"worker": 1, "server": 2, "job": 3}


def results(folder: Path) -> list[dict[str, Any]]:
    return [json.loads(path.read_text()) for path in folder.glob("result-*.json")]


def assert_counted(folder: Path, workers: int) -> None:
    """So many workers have ended alike, with every example applied once an epoch, and the schedule at its end."""
    expected = {"counts": [EPOCHS] * EXAMPLES, "steps": [STEPS, STEPS], "mean": EPOCHS - 1}
    if (found := results(folder)) != [expected] * workers:
        raise AssertionError(f"{workers} workers were to end with {expected}, and not with {found}.")


def computed() -> list[tuple[int, ...]]:
    """The epoch and the process of each batch so far."""
    return [tuple(map(int, line.split())) for line in Path("computed").read_text().splitlines()]


def note_batch(strategy: Any, epoch: int) -> None:
    with open("computed", "a") as file:
        file.write(f"{epoch} {os.getpid()}\n")
    epochs, processes = zip(*computed(), strict=True)
    done, is_restarting = epochs.count(epoch), Path("worker").exists() and len(set(processes)) < 3
    time.sleep(0.6 if is_restarting else 0.03)
    for disaster in sys.argv[3:]:
        is_due = epoch >= _AT[disaster] and done > 25 and not (is_restarting or Path(disaster).exists())
        if is_due and strategy.is_chief:
            Path(disaster).touch()
            launcher = psutil.Process(os.getppid())
            others = [each for each in launcher.children() if each.pid != os.getpid()]
            server = [each for each in others if "server-1" in " ".join(each.cmdline())]
            for process in {"worker": [psutil.Process()], "server": server, "job": [launcher, *others]}[disaster]:
                process.kill()
            if disaster == "job":
                os.kill(os.getpid(), signal.SIGKILL)


def with_torch() -> tuple[Any, list[float], int]:
    import torch

    import heteps.torch

    strategy = heteps.torch.Strategy(correction="none")
    model = torch.nn.ParameterDict({"counts": torch.zeros(EXAMPLES)})
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1.0)
    examples: Any = range(EXAMPLES)
    loader = torch.utils.data.DataLoader(examples, BATCH, shuffle=True)
    model, optimizer, loader, scheduler = strategy.prepare(model, optimizer, loader, scheduler)
    for epoch in range(EPOCHS):
        for rows in loader:
            torch.rand(3)  # as dropout would, which a resumed worker does not do again
            optimizer.zero_grad()
            (-model["counts"][rows].sum()).backward()
            optimizer.step()
            scheduler.step()
            strategy.mean("epoch", epoch)
            note_batch(strategy, epoch)
    return strategy, model["counts"].tolist(), scheduler.last_epoch


def with_jax() -> tuple[Any, list[float], int]:
    import jax.numpy as jnp
    import optax

    import heteps.jax

    def step(counts: Any, state: Any, rows: Any) -> Any:
        np.random.rand(3)
        updates, state = optimizer.update(jnp.zeros(EXAMPLES).at[rows].set(-1), state)
        note_batch(strategy, epoch)
        return counts + updates, state, {"epoch": epoch}

    strategy, optimizer = heteps.jax.Strategy(correction="none"), optax.sgd(lambda step: 1.0)
    counts, state = jnp.zeros(EXAMPLES), optimizer.init(jnp.zeros(EXAMPLES))
    for epoch in range(EPOCHS):  # noqa: B007 (the step reads it)
        counts, state = strategy.epoch(step, counts, state, np.arange(EXAMPLES), batch_size=BATCH)
    return strategy, counts.tolist(), int(state[1].count)


if __name__ == "__main__":
    os.chdir(sys.argv[2])
    sys.modules.update(tensorflow=None, keras=None)  # type: ignore[call-overload]
    strategy, counts, steps = {"torch": with_torch, "jax": with_jax}[sys.argv[1]]()
    result = {"counts": counts, "steps": [steps, strategy.iterations], "mean": strategy.mean("epoch")}
    Path(f"result-{strategy.rank}.json").write_text(json.dumps(result))
