"""Which of a model's tensors the servers hold, and how workers come to agree on all of them between epochs."""

from collections.abc import Collection, Iterable

from heteps.errors import HetepsError
from heteps.optimizers.outer import Average
from heteps.optimizers.plain import AddDelta, Frozen
from heteps.protocol.layout import Layout, Variable
from heteps.protocol.messages.training import Batching, Mode, ModelSignature
from heteps.workers.connection import Connection
from heteps.workers.local.choice import Requirement, choose
from heteps.workers.local.exchange import LocalExchange
from heteps.workers.local.variables import trained_rule
from heteps.workers.loop.model import Model, Role, Tensor

Sums = dict[str, list[float]]  # as a collective adds them up

_CHANGED = "changed "


class Declaration:
    """The variables that a model has on the servers. It declares them anew whenever they must be others.

    A tensor that nothing trains stays off the servers, so a frozen model never travels. Workers only compare its
    checksum. If it differs among them, or changes, it is declared from then on. Every such decision is taken from a
    collective's result, so a worker that replays the script takes the same.
    """

    local: LocalExchange

    def __init__(self, connection: Connection, model: Model, mode: Mode, why_local: str) -> None:
        self._connection, self._worker, self._run = connection, connection.worker, connection.run
        self._model, self._mode, self._why_local = model, mode, why_local
        self._signature: ModelSignature | None = None
        self._tensors: list[Tensor] = []
        self._roles: dict[str, Role] = {}  # of those that are declared even if their own role is "own"
        self._checksums: dict[str, int] = {}  # as the workers have last agreed

    def changed_by_script(self) -> Sums:
        """Before an epoch: this worker's part of the sums for `before_epoch`."""
        self._tensors = self._model.tensors()
        return self._changed(each.name for each in self._tensors if each.name in self._checksums)

    def before_epoch(self, sums: Sums, reference: int, batches: Batching) -> bool:
        """Give every worker the chief's model. Returns whether it was declared anew."""
        changed = _names(sums)
        for name in changed | self._differing():
            self._roles.setdefault(name, "chief's")
        if self._declare(reference, batches):
            return True
        if changed:
            variables = self._model.buffers.layout.variables
            self._model.store([index for index, each in enumerate(variables) if each.name in changed])
            self._run(self._worker.synchronize(changed=True))
            self._model.restore(range(len(variables)))
            self._note_checksums(each.name for each in variables)
        return False

    def changed_by_steps(self) -> Sums:
        """After an epoch: this worker's part of the sums for `after_epoch`."""
        exchanged = self._exchanged()
        return self._changed(each.name for each in self._tensors if each.name not in exchanged)

    def after_epoch(self, sums: Sums) -> bool:
        """Share what steps have changed beside the exchanged tensors, once those are pulled. Returns as above."""
        assert self._signature
        changed = _names(sums)
        self._note_checksums(self._exchanged())
        if not changed:
            return False
        self._tensors = self._model.tensors()
        for name in changed:
            self._roles[name] = "chief's" if sums[_CHANGED + name][1] else "averaged"
        return self.before_epoch(sums, self._signature.reference, self._signature.batches)

    def _changed(self, names: Iterable[str]) -> Sums:
        """For each tensor that has changed: 1, and whether it cannot be averaged."""
        model = self._model
        changed = (name for name in names if model.checksum(name) != self._checksums[name])
        return {_CHANGED + name: [1.0, float(not model.can_average(name))] for name in changed}

    def _differing(self) -> set[str]:
        """Of the undeclared tensors that are new, those that differ between workers who have them in one dtype."""
        new = [each for each in self._tensors if each.name not in self._checksums and self._role(each) == "own"]
        if not new:
            return set()
        self._note_checksums(each.name for each in new)
        own = {f"{each.dtype} {each.name}": self._checksums[each.name] for each in new}
        everyone = self._run(self._worker.gather(own))
        found = {key: {theirs[key] for theirs in everyone if key in theirs} for key in set().union(*everyone)}
        for key, checksum in own.items():
            if len(found.get(key, ())) == 1 and checksum not in found[key]:  # this worker has come too late for that
                raise HetepsError(
                    f"{key.partition(' ')[2]} is not trained, and on {self._connection.session.client.who} it differs "
                    "from what the job has started with. Load it from the same file, or seed its initial values."
                )
        return {key.partition(" ")[2] for key, checksums in found.items() if len(checksums) > 1}

    def _declare(self, reference: int, batches: Batching) -> bool:
        model, worker, last = self._model, self._worker, self._signature
        variables = [self._variable(each) for each in self._tensors if self._role(each) != "own"]
        is_current = last and worker.exchange.buffers is model.buffers  # and no other strategy's
        if last and is_current and (last.variables, last.reference, last.batches) == (variables, reference, batches):
            return False
        buffers = self._connection.allocate(variables)
        size, required = Layout(variables).pushed_size, Requirement("local", self._why_local)
        signature = ModelSignature(variables, reference, self._run(choose(worker, self._mode, size, required)), batches)
        model.buffers, self._signature = buffers, None
        model.store(range(len(variables)))
        self._run(worker.declare(buffers, signature))
        model.restore(range(len(variables)))
        self._signature, self.local = signature, LocalExchange(worker, model)
        self._run(self.local.start())
        for each in variables:  # one that is frozen later must stay, for workers that have not trained it
            self._roles.setdefault(each.name, "chief's")
        self._note_checksums(each.name for each in variables)
        return True

    def _role(self, tensor: Tensor) -> Role:
        return self._roles.get(tensor.name, "own") if tensor.role == "own" else tensor.role

    def _variable(self, tensor: Tensor) -> Variable:
        if (role := self._role(tensor)) == "chief's":
            return Variable(tensor.name, tensor.shape, tensor.dtype, tensor.itemsize, Frozen().spec())
        rules = {"trained": trained_rule(self._mode), "averaged": Average(tensor.forget), "summed": AddDelta()}
        return Variable(tensor.name, tensor.shape, "float32", 4, rules[role].spec())

    def _exchanged(self) -> Collection[str]:
        return {each.name for each in self._model.buffers.layout.variables if each.rule.pushed}

    def _note_checksums(self, names: Iterable[str]) -> None:
        self._checksums |= {name: self._model.checksum(name) for name in names}


def _names(sums: Sums) -> set[str]:
    return {key.removeprefix(_CHANGED) for key in sums if key.startswith(_CHANGED)}
