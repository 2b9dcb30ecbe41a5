"""Quantized layers against PyTorch."""

import numpy as np
import pytest
lazy import timm
lazy import torch

from fastpyr.core.network.inference import run_network
from fastpyr.core.network.quantization import PIXEL_MEAN, PIXEL_STD
from fastpyr.core.training.network_config import NeuralConfig
from fastpyr.errors import InputError
from tests.helpers.random_networks import requires_torch
lazy from fastpyr.core.training import network_model

pytestmark = requires_torch

SIZE = (12, 10)


def normalize(images):
    return (torch.from_numpy(images).permute(0, 3, 1, 2).float() - PIXEL_MEAN) / PIXEL_STD


@pytest.mark.parametrize(
    "options",
    [
        {"kernel_size": 1},
        {"kernel_size": 3, "padding": 1},
        {"kernel_size": 3, "padding": 1, "stride": 2},
        {"kernel_size": 3, "padding": 1, "groups": 24},
        {"kernel_size": 5, "padding": 2, "groups": 24, "stride": 2},
    ],
    ids=["pointwise", "plain", "strided", "depthwise", "strided-depthwise"],
)
@pytest.mark.parametrize("has_relu", [False, True])
def test_quantized_layer_matches_pytorch(options, has_relu):
    nn, block_class = torch.nn, network_model.Block
    torch.manual_seed(0)
    stride = options.get("stride", 1)
    norm = nn.BatchNorm2d(24)
    for tensor in norm.weight.data, norm.bias.data, norm.running_mean, norm.running_var:
        tensor.uniform_(0.1, 0.5)
    blocks = [
        block_class(nn.Conv2d(3, 24, 3, padding=1), has_relu=has_relu),
        block_class(nn.Conv2d(24, 24, **options), norm, has_relu=has_relu),
        block_class(nn.Conv2d(24, 6, (SIZE[0] // stride, SIZE[1] // stride))),
    ]
    blocks[1].residual = 0 if stride == 1 else None
    network = network_model.FloatNetwork(blocks, SIZE).eval()
    images = np.random.default_rng(0).integers(0, 256, (64, *SIZE, 3), np.uint8)

    quantized = network_model.export_network(network, [normalize(images)])

    expected = network(normalize(images)).numpy(force=True)
    errors = run_network(quantized, images) - expected
    assert np.sqrt((errors**2).mean()) < 0.04 * expected.std(axis=0).mean()


def test_converted_backbone_equals_timm():
    config = NeuralConfig(backbone_blocks=16)
    images = torch.randn(2, 3, 64, 48)
    model = timm.create_model(config.backbone, pretrained=True).eval()
    expected = model.blocks[:4](model.bn1(model.conv_stem(images)))
    network = network_model.FloatNetwork(network_model.load_backbone(config), (64, 48)).eval()
    torch.testing.assert_close(network.compute_activations(images)[-1], expected, atol=1e-3, rtol=0)


def test_convert_module_rejects_unsupported_operation():
    nn = torch.nn
    for module in nn.Hardswish(), nn.MaxPool2d(2), nn.Conv2d(8, 8, 1, groups=2):
        with pytest.raises(InputError, match="may have only"):
            network_model.convert_module(nn.Sequential(nn.Conv2d(3, 8, 1), module))
