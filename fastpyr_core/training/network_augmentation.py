"""Random variations of stored crops, computed on the training device."""

import torch
from torch import Tensor
from torch.nn import functional

from fastpyr.core.network.quantization import PIXEL_MEAN, PIXEL_STD
from fastpyr.core.training.network_samples import CropGeometry
from fastpyr.core.training.window_selection import is_upright

# A batch is in random order, so these select images by index.
_OCCLUDED_FRACTION = 0.25
_BLUR_INTERVAL = 4

# Standard deviations. Shifts are (x, y) fractions of the box; scales and gains are in octaves.
_SHIFT = (0.09, 0.1)
_UPRIGHT_SHIFT = (0.16, 0.06)
_SCALE = 0.17
_STRETCH = 0.07
_ROTATION = 0.04  # radians
_SATURATION = 0.4
_GAMMA = 0.35
_EXPOSURE = 0.35
_COLOR_CAST = 0.15
_HAZE = 0.15
_NOISE = 0.015


class Augmenter:
    """Turns stored crops into network inputs, and moves their objects' boxes to match."""

    def __init__(self, geometry: CropGeometry, mirror: bool, generator: torch.Generator) -> None:
        self._geometry = geometry
        self._mirror = mirror
        self._generator = generator
        self._device = device = generator.device
        self._is_upright = is_upright(geometry.aspect)
        self._shift_std = torch.tensor(_UPRIGHT_SHIFT if self._is_upright else _SHIFT).to(device)
        self._box_size = torch.tensor(geometry.box_size[::-1]).to(device)
        self._stored_half_size = torch.tensor(geometry.stored_size[::-1]).to(device) / 2
        # The coordinates of a crop's pixels, relative to its center.
        height, width = geometry.crop_size
        self._x = torch.arange(width, device=device) - (width - 1) / 2
        self._y = torch.arange(height, device=device)[:, None] - (height - 1) / 2

    def augment(self, crops: Tensor, neighbors: Tensor, jitter: Tensor) -> tuple[Tensor, Tensor]:
        """Return normalized images and their neighbors. `jitter` scales each sample's movement."""
        planes = crops.permute(0, 3, 1, 2).contiguous().float()
        images, neighbors = self._warp(planes, neighbors, jitter[:, None])
        images = self._recolor(self._blur(self._occlude(images.div_(255))))
        images.mul_(255 / PIXEL_STD).sub_(PIXEL_MEAN / PIXEL_STD)
        return images.contiguous(memory_format=torch.channels_last), neighbors

    def _draw_uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self._generator, device=self._device)

    def _draw_normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, device=self._device)

    def _warp(self, images: Tensor, neighbors: Tensor, jitter: Tensor) -> tuple[Tensor, Tensor]:
        """Shift, scale, rotate and mirror each image, and cut it to the crop's size."""
        count = len(images)
        shifts = jitter * self._shift_std * self._draw_normal(count, 2).clamp(-2, 2)
        octaves = jitter * _SCALE * self._draw_normal(count, 1).clamp(-2, 2)
        scales = 2 ** (octaves + _STRETCH * self._draw_normal(count, 2))
        signed_scales = scales.clone()
        if self._mirror:
            signed_scales[:, 0] *= torch.where(self._draw_uniform(count) < 0.5, -1, 1)
        angles = _ROTATION * self._draw_normal(count, 1, 1)

        x = self._x * signed_scales[:, 0, None, None]
        y = self._y * signed_scales[:, 1, None, None]
        left, top = (shifts * self._box_size).T[..., None, None]
        half_width, half_height = self._stored_half_size
        grid_x = (left + x) / half_width + angles * y / half_width
        grid_y = (top + y) / half_height - angles * x / half_height
        grid = torch.stack([grid_x, grid_y]).permute(1, 2, 3, 0)
        images = functional.grid_sample(images, grid, padding_mode="border", align_corners=False)

        centers = (neighbors[..., :2] - shifts[:, None]) / signed_scales[:, None]
        sizes = neighbors[..., 2:] / scales[:, None]
        if self._is_upright:
            sizes = sizes[..., 1:].expand_as(centers)
        return images, torch.cat([centers, sizes], dim=-1)

    def _occlude(self, images: Tensor) -> Tensor:
        """Cover the bottom or one side of the last images with part of the first ones."""
        count = int(_OCCLUDED_FRACTION * len(images))
        side, depth = self._draw_uniform(2, count, 1, 1, 1)
        box_width, box_height = self._box_size
        is_below = self._y > box_height * (0.15 + 0.35 * depth)
        is_beside = self._x * torch.sign(side - 0.7) > box_width * (0.15 + 0.5 * depth)
        mask = torch.where(side < 0.4, is_below, is_beside)
        occluders = images[:count].roll(images.shape[3] // 2, dims=3)
        images[-count:].lerp_(occluders, mask.float())
        return images

    def _blur(self, images: Tensor) -> Tensor:
        """Halve the resolution of evenly spaced images, as if their objects were small."""
        halved = functional.avg_pool2d(images[::_BLUR_INTERVAL], 2)
        images[::_BLUR_INTERVAL] = functional.interpolate(halved, images.shape[2:], mode="bilinear")
        return images

    def _recolor(self, images: Tensor) -> Tensor:
        """Imitate other cameras, in place."""
        saturation, gamma, exposure, haze, noise = self._draw_normal(5, len(images), 1, 1, 1)
        cast = self._draw_normal(len(images), 3, 1, 1)
        images.lerp_(images.mean(1, keepdim=True), (_SATURATION * saturation).clamp(max=1))
        images.clamp_(1e-4, 1).log_().mul_(2 ** (_GAMMA * gamma)).exp_()
        haze = (_HAZE * haze).clamp(0, 0.4)
        gains = 2 ** (_EXPOSURE * exposure + _COLOR_CAST * cast)
        images.mul_(gains * (1 - haze)).add_(haze / 2)
        images.addcmul_(_NOISE * noise, self._draw_normal(1, *images.shape[1:]))
        return images.clamp_(0, 1)
