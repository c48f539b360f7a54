"""A PyTorch script's tensors as the replica of local mode."""

from collections.abc import Collection, Iterator, Sequence
from functools import partial

import torch
from torch import nn
from torch.optim import Optimizer

from heteps.errors import HetepsError
from heteps.workers.local.replica import Deferred
from heteps.workers.loop.model import Model, Span, Tensor
from heteps.workers.torch import discovery, staging
from heteps.workers.torch.discovery import Found

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}  # by their bytes
_SUMMED_AT_ONCE = 1 << 18  # elements


class TorchModel(Model):
    """The tensors of the prepared `modules` and `optimizers`. It writes into them, so whatever is tied stays tied.

    A weight of 16 bits cannot hold all of what is added to it. The *remainder* is kept beside it, and read with it.
    The next push would otherwise take that rounding for a change of this worker's, and undo what others have done.
    """

    def __init__(self) -> None:
        self.modules: list[nn.Module] = []
        self.optimizers: list[Optimizer] = []
        self._found: dict[str, Found] = {}
        self._remainders: dict[str, torch.Tensor] = {}

    def tensors(self) -> list[Tensor]:
        self._found = {each.name: each for each in discovery.find(self.modules, self.optimizers)}
        return [
            Tensor(name, tuple(value.shape), str(value.dtype).removeprefix("torch."), value.itemsize, *each[2:])
            for name, each in self._found.items()
            for value in [self._value(name)]
        ]

    def trained(self) -> list[torch.Tensor]:
        return [each.get() for each in self._found.values() if each.is_optimized and each.get().requires_grad]

    def checksum(self, name: str) -> int:
        """A sum of words, each times an odd number for its place. Integers overflow alike on every device."""
        value = self._value(name)
        value = value if value.layout == torch.strided else value.to_sparse().coalesce().values()
        words = value.reshape(-1).contiguous().view(_INTEGERS[min(value.itemsize, 4)])
        odd = torch.arange(1, 2 * min(len(words), _SUMMED_AT_ONCE) + 1, 2, device=words.device)
        parts = [(part * odd[: len(part)]).sum() for part in words.split(_SUMMED_AT_ONCE)]
        return hash(tuple(torch.stack(parts).tolist()))

    def can_average(self, name: str) -> bool:
        return discovery.is_finite_float(self._value(name))

    def store(self, positions: Collection[int]) -> None:
        for name, held, value in self._whole(positions):
            held.copy_(value)
            self._remainders.pop(name, None)

    def restore(self, positions: Collection[int]) -> None:
        for name, held, value in self._whole(positions):
            value.copy_(held)
            if _is_narrow(value) and held.dtype != value.dtype:
                self._remainder(name).copy_((held - held.to(value.dtype)).view(-1))

    def read(self, start: int, stop: int) -> None:
        self._read(self.spans(start, stop), self._in_buffer(start, stop))

    def add(self, start: int, stop: int) -> None:
        self._add(self.spans(start, stop), self._in_buffer(start, stop))

    def begin_read(self, start: int, stop: int) -> Deferred | None:
        if device := self._staging_device(spans := self.spans(start, stop)):
            return staging.download(device, partial(self._read, spans), self._in_buffer(start, stop))
        return super().begin_read(start, stop)

    def prepare_add(self, start: int, stop: int) -> Deferred:
        if device := self._staging_device(spans := self.spans(start, stop)):
            return staging.upload(device, self._in_buffer(start, stop), partial(self._add, spans))
        return super().prepare_add(start, stop)

    def mend(self) -> None:
        states = (state for optimizer in self.optimizers for state in optimizer.state.values())
        for value in (value for state in states if isinstance(state, dict) for value in state.values()):
            if isinstance(value, torch.Tensor) and value.is_floating_point() and value.layout == torch.strided:
                value.nan_to_num_(posinf=0, neginf=0)
        for weight in self.trained():
            weight.grad = None

    def _read(self, spans: Sequence[Span], into: torch.Tensor) -> None:
        end = 0
        for span in spans:
            if end < span.at:
                into[end : span.at] = 0
            rows, part = self._rows(span)
            target, end = into[span.at : span.at + span.size], span.at + span.size
            target.copy_(rows.reshape(-1)[part])
            if span.name in self._remainders:
                target += self._remainder(span.name)[span.first : span.first + span.size].to(into.device)
        into[end:] = 0

    def _add(self, spans: Sequence[Span], values: torch.Tensor) -> None:
        for span in spans:
            rows, part = self._rows(span)
            flat, added = rows.contiguous().view(-1), values[span.at : span.at + span.size].to(rows.device)
            if _is_narrow(rows):
                remainder = self._remainder(span.name)[span.first : span.first + span.size]
                total = added + remainder + flat[part]
                flat[part] = total
                remainder.copy_(total - flat[part])
            else:
                flat[part].add_(added if rows.is_floating_point() else added.round().to(rows.dtype))
            if span.name.endswith("running_var"):  # the reply is added to a later value than it is of
                flat[part].clamp_(min=0)
            if not rows.is_contiguous():
                rows.copy_(flat.view(rows.shape))

    def _value(self, name: str) -> torch.Tensor:
        """Writing through `data` leaves alone the graphs that the script keeps from one batch to the next."""
        value = self._found[name].get().data
        return torch.view_as_real(value) if value.is_complex() else value

    def _rows(self, span: Span) -> tuple[torch.Tensor, slice]:
        """The rows that hold a span, and its place in them. With `channels_last`, only those must be copied."""
        value = self._value(span.name)
        if value.numel() != span.of:
            raise HetepsError(
                f"{span.name} has changed its shape within an epoch. Run the module once before training."
            )
        if value.is_contiguous():
            return value, slice(span.first, span.first + span.size)
        width = value.numel() // len(value)
        row, first = divmod(span.first, width)
        return value[row : -(-(span.first + span.size) // width)], slice(first, first + span.size)

    def _remainder(self, name: str) -> torch.Tensor:
        value = self._value(name)
        if name not in self._remainders or self._remainders[name].shape != (value.numel(),):
            with torch.inference_mode(False):
                self._remainders[name] = torch.zeros(value.numel(), dtype=torch.bfloat16, device=value.device)
        return self._remainders[name]

    def _whole(self, positions: Collection[int]) -> Iterator[tuple[str, torch.Tensor, torch.Tensor]]:
        """Of each variable with elements: its name, its place in the weights buffer, and the script's tensor."""
        layout = self.buffers.layout
        for variable, offset in ((layout.variables[each], layout.offsets[each]) for each in positions):
            if variable.nbytes:
                held = torch.from_numpy(self.buffers.weight_bytes[offset : offset + variable.nbytes])
                typed = held.view(getattr(torch, variable.dtype)).view(variable.shape)
                yield variable.name, typed, self._value(variable.name)

    def _in_buffer(self, start: int, stop: int) -> torch.Tensor:
        return torch.from_numpy(self.buffers.gradient_bytes[start:stop]).view(torch.float32)

    def _staging_device(self, spans: Sequence[Span]) -> torch.device | None:
        devices = (self._found[span.name].get().device for span in spans)
        return next((device for device in devices if device.type in staging.DEVICE_TYPES), None)


def _is_narrow(value: torch.Tensor) -> bool:
    return value.is_floating_point() and value.itemsize < 4
