"""Fine-tuning the rescorer's network on a pool of crops, in resumable chunks of steps."""

from collections.abc import Iterator, Mapping
from math import cos, pi

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fastpyr.core.common.arrays import Array, UInt8Array
from fastpyr.core.network.layers import Network
from fastpyr.core.rescoring.neural import DELTA_UNIT
from fastpyr.core.training.network_augmentation import Augmenter
from fastpyr.core.training.network_config import NeuralConfig
from fastpyr.core.training.network_model import build_network, export_network, load_backbone
from fastpyr.core.training.network_samples import CropGeometry, SampleGroup, Samples
from fastpyr.core.training.window_selection import is_upright

CHUNK_STEPS = 25
_LEARNING_RATE = 2e-3  # for batches of 256; it follows the square root of the batch size
_WEIGHT_DECAY = 0.05
_WARMUP_FRACTION = 0.15
_BATCH_FRACTIONS = {
    SampleGroup.OBJECT: 0.25,
    SampleGroup.MATCH: 0.13,
    SampleGroup.NEAR_MISS: 0.22,
    SampleGroup.BACKGROUND: 0.4,
}
_MIN_SAMPLING_WEIGHT = 0.02  # added to a negative's last error
_CANDIDATE_JITTER = 0.5  # relative to that of labeled boxes
_NEGATIVE_IOU = 0.3  # the score's target rises from 0 here
_POSITIVE_IOU = 0.7  # to 1 here
_BOX_LOSS_WEIGHT = 2.0
_CALIBRATION_BATCHES = 16
_CALIBRATION_BATCH_SIZE = 64


class NetworkTrainer:
    """Trains on a CUDA device if there is one. The crops stay in host memory."""

    def __init__(
        self,
        config: NeuralConfig,
        geometry: CropGeometry,
        samples: Samples,
        crops: UInt8Array,
        *,
        mirror: bool,
        seed: int,
    ) -> None:
        self.step = 0
        object_count = np.count_nonzero(samples.groups == SampleGroup.OBJECT)
        self.step_count = config.choose_step_count(int(object_count))
        self.loss = 0.0  # the mean over the last chunk
        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self._config = config
        self._seed = seed
        self._is_upright = is_upright(geometry.aspect)
        self._crops = torch.from_numpy(crops)
        self._neighbors = torch.from_numpy(samples.neighbors).to(self.device)
        self._groups = samples.groups
        jitter = np.where(samples.groups == SampleGroup.OBJECT, 1, _CANDIDATE_JITTER)
        self._jitter = torch.from_numpy(jitter).float().to(self.device)
        self._errors = torch.full((len(crops),), 0.5, device=self.device)
        self._generator = torch.Generator(self.device)
        self._augmenter = Augmenter(geometry, mirror, self._generator)
        with torch.random.fork_rng(devices=[]):
            backbone = load_backbone(config)
            torch.default_generator.manual_seed(seed)
            self.network = build_network(backbone, geometry.crop_size)
        self.network.to(self.device, memory_format=torch.channels_last)
        self._parameters = [tensor for tensor in self.network.parameters() if tensor.requires_grad]
        self._optimizer = torch.optim.AdamW(
            self._parameters, weight_decay=_WEIGHT_DECAY, fused=True
        )

    def train_chunk(self) -> None:
        """Run up to CHUNK_STEPS steps. The result depends only on the seed and the saved state."""
        self.network.train()
        batch_count = min(CHUNK_STEPS, self.step_count - self.step)
        losses = []
        for batch in self._draw_batches(batch_count, self._config.network_batch):
            losses.append(self._train_step(*batch))
            self.step += 1
        self.loss = torch.stack(losses).mean().item()

    def export(self) -> Network:
        """Return the network in 8 bits."""
        batches = self._draw_batches(_CALIBRATION_BATCHES, _CALIBRATION_BATCH_SIZE)
        return export_network(self.network, (images for _, images, _ in batches))

    def to_arrays(self) -> dict[str, Array]:
        """Return the state of the weights, the optimizer and the sampler."""
        tensors = {f"network.{name}": value for name, value in self.network.state_dict().items()}
        for index, state in self._optimizer.state_dict()["state"].items():
            tensors |= {f"optimizer.{index}.{name}": value for name, value in state.items()}
        tensors["errors"] = self._errors
        return {name: tensor.numpy(force=True) for name, tensor in tensors.items()}

    def restore(self, step: int, loss: float, arrays: Mapping[str, Array]) -> None:
        """Continue from what `to_arrays` returned after `step` steps."""
        tensors = {name: torch.tensor(array) for name, array in arrays.items()}
        self.network.load_state_dict(
            {name: tensors[f"network.{name}"] for name in self.network.state_dict()}
        )
        optimizer_state = self._optimizer.state_dict()
        for index, parameter in enumerate(self._parameters):
            state = {"step": tensors[f"optimizer.{index}.step"]}
            for name in "exp_avg", "exp_avg_sq":
                # The fused optimizer needs its state in the parameter's memory layout.
                state[name] = torch.empty_like(parameter).copy_(
                    tensors[f"optimizer.{index}.{name}"]
                )
            optimizer_state["state"][index] = state
        self._optimizer.load_state_dict(optimizer_state)
        if len(tensors["errors"]) == len(self._errors):  # else an image has become unreadable
            self._errors.copy_(tensors["errors"])
        self.step = step
        self.loss = loss

    def _draw_batches(self, count: int, size: int) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Yield the pool rows, the images and the neighbors of each batch."""
        rng = np.random.default_rng([self._seed, self.step])
        self._generator.manual_seed(int(rng.integers(1 << 62)))
        for host_rows in torch.from_numpy(self._draw_rows(rng, count, size)):
            crops = self._crops.index_select(0, host_rows).to(self.device)
            rows = host_rows.to(self.device)
            yield rows, *self._augmenter.augment(crops, self._neighbors[rows], self._jitter[rows])

    def _draw_rows(self, rng: np.random.Generator, count: int, size: int) -> Array:
        """Return (batch, sample) rows. Negatives are drawn in proportion to their last error."""
        errors = self._errors.numpy(force=True)
        is_negative = self._groups >= SampleGroup.NEAR_MISS
        weights = np.where(is_negative, errors.astype(np.float64) + _MIN_SAMPLING_WEIGHT, 1.0)
        for group, fraction in _BATCH_FRACTIONS.items():
            members = self._groups == group
            if members.any():
                weights[members] *= fraction / weights[members].sum()
        return rng.choice(len(weights), (count, size), p=weights / weights.sum())

    def _train_step(self, rows: Tensor, images: Tensor, neighbors: Tensor) -> Tensor:
        self._optimizer.param_groups[0]["lr"] = self._compute_learning_rate()
        with torch.autocast("cuda", torch.bfloat16, enabled=self.device.type == "cuda"):
            outputs = self.network(images)
        loss, errors = compute_loss(outputs.float(), neighbors, self._is_upright)
        self._optimizer.zero_grad()
        loss.backward()
        self._optimizer.step()
        # A row may occur twice in a batch; the maximum does not depend on the order of writes.
        self._errors.scatter_reduce_(0, rows, errors, "amax", include_self=False)
        return loss.detach()

    def _compute_learning_rate(self) -> float:
        """Rise linearly, then fall along a cosine."""
        progress = (self.step + 0.5) / self.step_count
        peak = _LEARNING_RATE * float(np.sqrt(self._config.network_batch / 256))
        if progress < _WARMUP_FRACTION:
            return peak * progress / _WARMUP_FRACTION
        return peak * (1 + cos(pi * (progress - _WARMUP_FRACTION) / (1 - _WARMUP_FRACTION))) / 2


def compute_loss(outputs: Tensor, neighbors: Tensor, is_upright: bool) -> tuple[Tensor, Tensor]:
    """Return the batch's loss, and the absolute error of each sample's probability."""
    logits, deltas = outputs[:, 0], outputs[:, 1:]
    unit_box = functional.pad(torch.ones_like(deltas[:, :2]), (2, 0))
    ious, nearest = _compute_ious(unit_box[:, None], neighbors).max(dim=1)
    objects = neighbors.take_along_dim(nearest[:, None, None], dim=1)[:, 0]
    is_near = ious > _NEGATIVE_IOU

    refined = unit_box + (DELTA_UNIT * deltas.detach()).clamp(-0.5, 1)
    if is_upright:
        refined[:, 2] = refined[:, 3]
    quality = (ious + is_near * _compute_ious(refined, objects)) / 2
    targets = ((quality - _NEGATIVE_IOU) / (_POSITIVE_IOU - _NEGATIVE_IOU)).clamp(0, 1)
    score_loss = functional.binary_cross_entropy_with_logits(logits, targets)

    target_deltas = (objects - unit_box) / DELTA_UNIT
    box_losses = functional.smooth_l1_loss(deltas, target_deltas, reduction="none", beta=0.2)
    box_loss = (box_losses.mean(dim=1) * is_near).mean()
    return score_loss + _BOX_LOSS_WEIGHT * box_loss, (logits.detach().sigmoid() - targets).abs()


def _compute_ious(first: Tensor, second: Tensor) -> Tensor:
    """Return the IoU of boxes that are (center x, center y, width, height)."""
    first_centers, first_sizes = first.chunk(2, dim=-1)
    second_centers, second_sizes = second.chunk(2, dim=-1)
    near = torch.maximum(first_centers - first_sizes / 2, second_centers - second_sizes / 2)
    far = torch.minimum(first_centers + first_sizes / 2, second_centers + second_sizes / 2)
    shared = (far - near).clamp(min=0).prod(dim=-1)
    return shared / (first_sizes.prod(dim=-1) + second_sizes.prod(dim=-1) - shared)
