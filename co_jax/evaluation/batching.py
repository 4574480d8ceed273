"""How an evaluation cuts its work to suit the devices: batch widths, and when the host syncs."""

import dataclasses
import math

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from co_jax import hardware
from co_jax.devices import local as local_devices
from co_jax.errors import require
from co_jax.evaluation.external_models import ExternalModel
from co_jax.types import Classifier, PyTree

CPU_BATCH_PIXELS = 100_000  # 32 CIFAR images; larger batches are no faster per image
EXTERNAL_BATCH = 128  # for a PyTorch module on a GPU, whose use of memory is not known
FORWARD_BATCH = 256  # for a model that may have no derivative to measure its memory by


@dataclasses.dataclass(frozen=True)
class Batching:
    """All local devices, and the few batch widths that are ever compiled for them."""

    mesh: Mesh
    widths: tuple[int, ...]  # widest first
    on_accelerator: bool

    @classmethod
    def local(
        cls,
        batch_size: int | None,
        classifier: Classifier | ExternalModel,
        image_shape: tuple[int, ...],
        with_gradient: bool,
    ) -> "Batching":
        require(
            batch_size is None or batch_size >= 1,
            f"The batch size is {batch_size}, but must be at least 1.",
        )
        devices, on_accelerator = local_devices(), hardware.is_accelerator()
        if isinstance(classifier, ExternalModel):  # the host waits for each of its passes anyway
            devices, on_accelerator = devices[:1], False
            batch_size = batch_size or (EXTERNAL_BATCH if classifier.on_accelerator else None)
        if batch_size is not None:
            share = math.ceil(batch_size / len(devices))
        elif on_accelerator:
            assert not isinstance(classifier, ExternalModel)
            share = (
                hardware.widest_batch(classifier, image_shape) if with_gradient else FORWARD_BATCH
            )
        else:
            fitting = CPU_BATCH_PIXELS / math.prod(image_shape)
            share = 2 ** round(math.log2(np.clip(fitting, 1, 128)))
        # Narrower batches serve samples, and the last few images.
        parts = (128, 16) if on_accelerator else (share // 4, share // 16)
        shares = [share, *(part for part in parts if 2 <= part < share)]
        mesh = Mesh(np.array(devices), ("data",))
        return cls(mesh, tuple(part * len(devices) for part in shares), on_accelerator)

    @property
    def passes_per_sync(self) -> int:
        """Reading results idles an accelerator. A CPU must do so often, to answer Ctrl-C."""
        return 50 if self.on_accelerator else 6

    def width_holding(self, count: int) -> int:
        return min((width for width in self.widths if width >= count), default=self.widths[0])

    def width_for(self, count: int) -> int:
        """The width that gets through `count` trials soonest."""
        if not self.on_accelerator:
            return self.width_holding(count)
        launch = 32 * self.mesh.size  # a pass's fixed cost, in images
        return min(self.widths, key=lambda width: math.ceil(count / width) * (width + launch))

    @property
    def by_image(self) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec("data"))

    @property
    def everywhere(self) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec())

    def split(self, batch: PyTree) -> PyTree:
        return jax.device_put(batch, self.by_image)

    def replicate(self, tree: PyTree) -> PyTree:
        return jax.device_put(tree, self.everywhere)
