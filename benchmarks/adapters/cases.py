"""What a worker's script is to train, and what it has measured."""

from typing import Literal

from msgspec import Struct


class Case(Struct, frozen=True):
    """The settings of one comparison."""

    title: str
    script: Literal["torch_script", "jax_script", "keras_script"]
    batches: int  # of an epoch
    batch: int = 64
    goal: float = 0.95  # of the plain framework's speed
    backend: str = ""  # of Keras
    resnet: bool = False  # ResNet-50 in place of the MLP, on images of `side` pixels
    side: int = 224
    device: str = "cpu"
    partner: bool = False  # whether a second worker, which only waits and moves its weights, gives it changes to merge
    epochs: int = 16  # of each side. The first is not timed. On a shared CPU, two epochs differ by up to a fifth


class Outcome(Struct):
    """What one run of a script has measured. Times are seconds for each example that it has trained, by epoch."""

    plain: list[float]
    heteps: list[float]
    difference: float  # the largest, of any weight
    weights: int


WIDTHS = (784, 1536, 1024, 10)  # of the MLP

CASES = {
    "torch": Case("PyTorch", "torch_script", 300),
    "jax": Case("JAX with optax", "jax_script", 300),
    "keras-torch": Case("Keras on PyTorch", "keras_script", 300, backend="torch"),
    "keras-jax": Case("Keras on JAX", "keras_script", 300, backend="jax"),
    "resnet": Case("ResNet-50", "torch_script", 200, goal=0.92, resnet=True, device="cuda", epochs=4),
    "resnet-merging": Case(
        "ResNet-50, merging another worker's changes",
        "torch_script",
        400,
        64,
        0.92,
        resnet=True,
        device="cuda",
        partner=True,
        epochs=4,
    ),
}
