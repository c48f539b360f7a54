"""Builders of the orders and requests that a shard gets."""

import numpy as np

from heteps.message import Request

SENDER = {"worker": "w-0", "incarnation": 1, "plan": 1, "shard": 0}


def spec(*pieces, reference=64, lag=0.0, iterations=0):
    """Each piece is a rule and a number of float32 elements."""
    common = {"shard": 0, "counts": True, "reference": reference, "lag": lag}
    return {**common, "iterations": [iterations], "pieces": [[rule.to_wire(), 4 * size, 0] for rule, size in pieces]}


def as_bytes(values):
    return np.array(values, np.float32).view(np.uint8)


def push(*gradients, start=0, examples=64, **header):
    buffers = [as_bytes(gradient) for gradient in gradients]
    usual = {"op": "push", "optimizer": 0, "sections": list(range(len(buffers))), "rate": 0.1, "pulled_at": 0}
    covers = {"ranges": [(start, start + examples)], "pass": 0} if "sequence" not in header else {}
    header = {**SENDER, **usual, **covers, "examples": examples, "weight": examples, **header}
    return Request(header, buffers, [np.zeros_like(buffer) for buffer in buffers])


def assign(shard, values, section=0, row=0):
    shard.handle(Request({**SENDER, "op": "assign", "windows": [(section, row, 0)]}, [as_bytes(values)]))


def pull(shard, size, section=0, row=0):
    values = np.zeros(size, np.float32)
    header = {**SENDER, "incarnation": 99, "op": "pull", "windows": [(section, row, 0)]}
    shard.handle(Request(header, into=[values.view(np.uint8)]))
    return values
