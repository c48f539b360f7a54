"""A GPU server's weights and state count against its GPU's memory, and its buffers against main memory."""

import pytest

from heteps.coordinator.placement.dense import Capacity, place
from heteps.coordinator.placement.reserve import Reserve
from heteps.errors import HetepsError
from heteps.optimizers.adam import Adam
from heteps.protocol.layout import Layout, Variable

MIB = 1 << 20
LAYOUT = Layout([Variable("w", (MIB,), "float32", 4, Adam().spec())])  # 4 MiB, and 12 MiB with its state
ALONE, SAVED = Reserve(LAYOUT, workers=1), Reserve(LAYOUT, workers=1, checkpoints=True)


def card(gpu_memory, memory=1000, **others):
    return Capacity("card", memory * MIB, device="cuda:0", gpu_memory=gpu_memory * MIB, **others)


def test_its_part_follows_its_gpus_memory():
    on_gpu, on_cpu = place(ALONE, [card(100), Capacity("host", 300 * MIB)])
    assert (on_gpu.weight_bytes, on_cpu.weight_bytes) == (MIB, 3 * MIB)
    assert on_gpu.reason.startswith("GPU memory 100")


@pytest.mark.parametrize(("server", "limit"), [(card(3, share=9), "GPU memory 3"), (card(99, 2, share=9), "memory 2")])
def test_either_memory_limits_it(server, limit):
    on_gpu, _ = place(ALONE, [server, Capacity("host", 300 * MIB, share=1)])
    assert (on_gpu.bytes, on_gpu.buffer_bytes) == (3 * MIB, 2 * MIB)
    assert on_gpu.reason.startswith(f"full: limited by {limit}")


def test_a_checkpoints_snapshot_lies_in_main_memory():
    assert place(SAVED, [card(12, 20)])[0].bytes == 12 * MIB
    for server in (card(11, 20), card(12, 19)):
        with pytest.raises(HetepsError, match=r"does not fit.* on GPUs"):
            place(SAVED, [server])
