"""Which of a model's tensors the servers hold, and how workers come to agree on all of them between epochs."""

from collections.abc import Collection, Iterable

from heteps.errors import HetepsError, Unsupported
from heteps.optimizers.outer import Average
from heteps.optimizers.plain import AddDelta, Frozen
from heteps.protocol.layout import Variable
from heteps.protocol.messages.training import Batching, Mode, ModelSignature
from heteps.workers.connection import Connection
from heteps.workers.local.choice import Requirement, choose
from heteps.workers.local.exchange import LocalExchange
from heteps.workers.local.variables import trained_rule
from heteps.workers.loop.model import Model, Role, Tensor

Sums = dict[str, list[float]]  # as a collective adds them up

_CHANGED, _FROZEN, _THAWED = "changed ", "frozen ", "thawed "  # before a tensor's name


class Declaration:
    """The variables that a model has on the servers. It declares them anew whenever they must be others.

    A tensor that nothing trains stays off the servers, so a frozen model never travels. Workers only compare its
    checksum. If it differs among them, or changes, it is declared from then on. Every such decision is taken from a
    collective's result, so a worker that replays the script takes the same.
    """

    local: LocalExchange
    separate = True  # whether the workers must agree in a barrier before each epoch, as until a model is declared

    def __init__(self, connection: Connection, model: Model, mode: Mode, why_local: str) -> None:
        self._connection, self._worker, self._run = connection, connection.worker, connection.run
        self._model, self._mode, self._why_local = model, mode, why_local
        self._signature: ModelSignature | None = None
        self._tensors: list[Tensor] = []
        self._roles: dict[str, Role] = {}  # as the workers have agreed, like the next
        self._checksums: dict[str, int] = {}
        self._declared: set[str] = set()  # ever. Those stay on the servers, for workers that have not trained them
        self._were_trained: set[str] = set()  # as this worker's model showed them at the last epoch's end

    def forget_roles(self) -> None:
        """Take the roles afresh from the model, which is another."""
        self._roles = {}

    def changed_by_script(self) -> Sums:
        """Before an epoch: this worker's part of the sums for `before_epoch`.

        What a loop's body freezes, as a GAN's does with its critic, does not count: the next batch may thaw it.
        """
        self._tensors = self._model.tensors()
        sums = self._changed(each.name for each in self._tensors if each.name in self._checksums)
        for name, role in ((each.name, each.role) for each in self._tensors if each.name in self._roles):
            if role == "trained" != self._roles[name]:
                sums[_THAWED + name] = [1.0]
            elif role != "trained" == self._roles[name] and name in self._were_trained:
                sums[_FROZEN + name] = [1.0]
        return sums

    def is_current(self, reference: int, batches: Batching) -> bool:
        """After `changed_by_script`: whether `before_epoch` has nothing to do, if the sums name no change."""
        known = all(each.name in self._roles and each.name in self._checksums for each in self._tensors)
        return known and self._is_declared(self._variables(), reference, batches)

    def before_epoch(self, sums: Sums, reference: int, batches: Batching) -> bool:
        """Give every worker the chief's model. Returns whether it was declared anew."""
        changed = _names(sums, _CHANGED)
        self._roles = {each.name: each.role for each in self._tensors} | self._roles
        self._roles.update((name, "own") for name in _names(sums, _FROZEN))
        self._roles.update((name, "trained") for name in _names(sums, _THAWED))
        self._declared |= changed | self._differing()
        if self._declare(reference, batches):
            return True
        if changed:
            variables = self._model.buffers.layout.variables
            self._model.store([index for index, each in enumerate(variables) if each.name in changed])
            self._run(self._worker.synchronize(changed=True))
            self._model.restore(range(len(variables)))
            self._note_checksums(each.name for each in variables)
        return False

    def trained_checksums(self) -> list[int]:
        return [self._model.checksum(each.name) for each in self._tensors if self._roles[each.name] == "trained"]

    def changed_by_steps(self, *, pulls: bool) -> Sums:
        """After an epoch: this worker's part of the sums for `after_epoch`. It leaves out what a pull changes."""
        exchanged = self._exchanged() if pulls else ()
        return self._changed(each.name for each in self._tensors if each.name not in exchanged)

    def after_epoch(self, sums: Sums, *, stopped: bool) -> bool:
        """Give every worker the chief's values of what the steps have changed and no pull has. Returns as above.

        If the script has `stopped` the epoch, the changes may be its own since then.
        """
        assert self._signature
        changed, exchanged = _names(sums, _CHANGED), self._exchanged()
        self._tensors = self._model.tensors()
        self._were_trained = {each.name for each in self._tensors if each.role == "trained"}
        self._note_checksums(exchanged)
        for each in (each for each in self._tensors if each.name in changed):
            if self._roles[each.name] == "trained" and not stopped:
                raise Unsupported(
                    f"a loop that changes {each.name} with no step of a prepared optimizer, as a CUDA graph does",
                    "Prepare the optimizer, and call its `step` for each update.",
                )
            if each.name not in exchanged and not sums[_CHANGED + each.name][1]:
                self._roles[each.name] = "trained" if each.is_optimized else "averaged"
        return bool(changed) and self.before_epoch(sums, self._signature.reference, self._signature.batches)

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
        model, worker, variables = self._model, self._worker, self._variables()
        if self._is_declared(variables, reference, batches):
            return False
        buffers = self._connection.allocate(variables)
        size, required = buffers.layout.pushed_size, Requirement("local", self._why_local)
        signature = ModelSignature(variables, reference, self._run(choose(worker, self._mode, size, required)), batches)
        model.buffers, self._signature = buffers, None
        model.store(range(len(variables)))
        self.separate = self._run(worker.declare(buffers, signature)).separate
        model.restore(range(len(variables)))
        self._signature, self.local = signature, LocalExchange(worker, model)
        self._run(self.local.start())
        self._declared |= {each.name for each in variables}
        self._note_checksums(each.name for each in variables)
        return True

    def _is_declared(self, variables: list[Variable], reference: int, batches: Batching) -> bool:
        if not (last := self._signature) or self._worker.exchange.buffers is not self._model.buffers:
            return False  # another strategy may have declared its model since
        return (last.variables, last.reference, last.batches) == (variables, reference, batches)

    def _variables(self) -> list[Variable]:
        return [self._variable(each) for each in self._tensors if self._role(each) != "own"]

    def _role(self, tensor: Tensor) -> Role:
        role = self._roles[tensor.name]
        return "chief's" if role == "own" and tensor.name in self._declared else role

    def _variable(self, tensor: Tensor) -> Variable:
        if (role := self._role(tensor)) == "chief's":
            return Variable(tensor.name, tensor.shape, tensor.dtype, tensor.itemsize, Frozen().spec())
        rules = {"trained": trained_rule(self._mode), "averaged": Average(tensor.forget), "summed": AddDelta()}
        return Variable(tensor.name, tensor.shape, "float32", 4, rules[role].spec())

    def _exchanged(self) -> Collection[str]:
        return {each.name for each in self._model.buffers.layout.variables if each.rule.pushed}

    def _note_checksums(self, names: Iterable[str]) -> None:
        self._checksums |= {name: self._model.checksum(name) for name in names}


def _names(sums: Sums, prefix: str) -> set[str]:
    return {key.removeprefix(prefix) for key in sums if key.startswith(prefix)}
