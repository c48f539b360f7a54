"""A script that counts its examples, with no TensorFlow or Keras: `interrupted.py torch|jax DISASTER...`.

Disasters happen once each, in turn: `worker` kills a worker in the second epoch, `server` a server in the third, and
`job` everything in the fourth.
"""

import json
import os
import signal
import sys
import time
from pathlib import Path

import numpy as np
import psutil

EXAMPLES, BATCH, EPOCHS = 400, 8, 5
STEPS = EPOCHS * EXAMPLES // BATCH
_AT = {"worker": 1, "server": 2, "job": 3}


def computed():
    """The epoch and the process of each batch so far."""
    return [tuple(map(int, line.split())) for line in Path("computed").read_text().splitlines()]


def note_batch(strategy, epoch):
    with open("computed", "a") as file:
        file.write(f"{epoch} {os.getpid()}\n")
    epochs, processes = zip(*computed(), strict=True)
    done, is_restarting = epochs.count(epoch), Path("worker").exists() and len(set(processes)) < 3
    time.sleep(0.6 if is_restarting else 0.03)
    for disaster in sys.argv[2:]:
        is_due = epoch >= _AT[disaster] and done > 25 and not (is_restarting or Path(disaster).exists())
        if is_due and strategy.is_chief:
            Path(disaster).touch()
            launcher = psutil.Process().parent()
            others = [each for each in launcher.children() if each.pid != os.getpid()]
            server = [each for each in others if "server-1" in " ".join(each.cmdline())]
            for process in {"worker": [psutil.Process()], "server": server, "job": [launcher, *others]}[disaster]:
                process.kill()
            if disaster == "job":
                os.kill(os.getpid(), signal.SIGKILL)


def with_torch():
    import torch

    import heteps.torch

    strategy = heteps.torch.Strategy(correction="none")
    model = torch.nn.ParameterDict({"counts": torch.zeros(EXAMPLES)})
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1.0)
    loader = torch.utils.data.DataLoader(range(EXAMPLES), BATCH, shuffle=True)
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


def with_jax():
    import jax.numpy as jnp
    import optax

    import heteps.jax

    def step(counts, state, rows):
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
    sys.modules.update(tensorflow=None, keras=None)
    strategy, counts, steps = {"torch": with_torch, "jax": with_jax}[sys.argv[1]]()
    result = {"counts": counts, "steps": [steps, strategy.iterations], "mean": strategy.mean("epoch")}
    Path(f"result-{os.getpid()}.json").write_text(json.dumps(result))
