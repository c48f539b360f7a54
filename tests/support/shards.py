"""Builders of a shard's spec, and of the requests that it gets."""

import itertools

import numpy as np
from msgspec.structs import replace

from heteps.optimizers.staleness import Clock
from heteps.protocol.messages.base import Context, Request
from heteps.protocol.messages.commands import ShardSpec
from heteps.protocol.messages.local import PushChange
from heteps.protocol.messages.shards import Assign, Offset, Pull, Push

SENDER = Context(job="j", instance_id="t", name="w-0", incarnation=1, plan=1, shard=0)
_assignments = itertools.count()


def spec(*sections, reference=64, lag=0.0, iterations=0, correction="full", **fields):
    """Each section is a rule and a number of float32 elements."""
    extents = [(rule.spec(), (0, 4 * size), 0) for rule, size in sections]
    return ShardSpec(0, extents, [Clock(reference, lag, iterations, correction=correction)], **fields)


def as_bytes(values):
    return np.array(values, np.float32).view(np.uint8)


def push(*gradients, start=0, examples=64, **fields):
    """A leased push, unless it has `epoch=None`. `fields` are those of a `Push` or of its `Context`."""
    sender = replace(SENDER, **{name: fields.pop(name) for name in Context.__struct_fields__ if name in fields})
    message = Push(0, 0, 0.1, examples, step_examples=examples, pulled_at=0, ahead=True, deltas=True)
    if fields.setdefault("epoch", 0) is not None:
        message.ranges, message.counted = [(start, start + examples)], examples
    buffers = [as_bytes(gradient) for gradient in gradients]
    return Request(replace(message, **fields), sender, buffers, [np.zeros_like(buffer) for buffer in buffers])


def change(*values, sequence=1, examples=64, **fields):
    """An exact change of local mode, with an exact reply. `fields` are those of a `PushChange` or of its `Context`."""
    sender = replace(SENDER, **{name: fields.pop(name) for name in Context.__struct_fields__ if name in fields})
    message = replace(PushChange(sequence, 0, 1.0, 1.0, examples, examples, 0, 32, "exact"), **fields)
    buffers = [as_bytes(each) for each in values]
    return Request(message, sender, buffers, [np.zeros_like(buffer) for buffer in buffers])


def assign(shard, values, section=0, array=0):
    shard.assign(Request(Assign(next(_assignments), [Offset(section, array, 0)]), SENDER, [as_bytes(values)]))


def pull(shard, size, section=0, array=0):
    values, unfenced = np.zeros(size, np.float32), replace(SENDER, incarnation=99)
    shard.pull(Request(Pull([Offset(section, array, 0)]), unfenced, into=[values.view(np.uint8)]))
    return values
