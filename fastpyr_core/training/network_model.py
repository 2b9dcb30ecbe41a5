"""The rescorer's network in PyTorch: a pretrained backbone, a head, and their quantization."""

import operator
import os
from collections.abc import Iterable
from copy import deepcopy
from itertools import chain
from pathlib import Path
from typing import Any

import timm
import torch
from torch import Tensor, fx, nn

from fastpyr.core.common.arrays import Size
from fastpyr.core.network.layers import Network
from fastpyr.core.network.quantization import FloatLayer, quantize_network
from fastpyr.core.rescoring.neural import OUTPUT_COUNT
from fastpyr.core.training.network_config import NeuralConfig
from fastpyr.errors import InputError

_HEAD_CHANNELS = 64
_HIDDEN_UNITS = 128
_FROZEN_BLOCK_COUNT = 3  # their large tensors would take a third of the training time


class Block(nn.Module):  # type: ignore[misc]
    """The float counterpart of a `Layer`: convolution, normalization, residual and ReLU."""

    def __init__(
        self, convolution: nn.Conv2d, norm: nn.BatchNorm2d | None = None, has_relu: bool = False
    ) -> None:
        super().__init__()
        self.convolution = convolution
        self.norm = norm
        self.residual: int | None = None
        self.has_relu = has_relu

    def fold_norm(self) -> None:
        """Merge the normalization, with its running statistics, into the convolution."""
        if self.norm is not None:
            self.convolution = nn.utils.fuse_conv_bn_eval(self.convolution.eval(), self.norm.eval())
            self.norm = None

    def forward(self, values: Tensor, earlier_outputs: list[Tensor]) -> Tensor:
        values = self._convolve(values)
        if self.norm is not None:
            values = self.norm(values)
        if self.residual is not None:
            values = values + earlier_outputs[self.residual]
        return values.relu_() if self.has_relu else values

    def _convolve(self, values: Tensor) -> Tensor:
        convolution = self.convolution
        is_pointwise = convolution.kernel_size == convolution.stride == (1, 1)
        if not is_pointwise or convolution.groups > 1:
            return convolution(values)
        # On a CPU, a matrix product and its gradients are faster than the same convolution.
        weights = convolution.weight.flatten(1)
        products = nn.functional.linear(values.permute(0, 2, 3, 1), weights, convolution.bias)
        return products.permute(0, 3, 1, 2)


class FloatNetwork(nn.Module):  # type: ignore[misc]
    """A chain of blocks, from normalized (image, 3, row, column) input to (image, output)."""

    def __init__(self, blocks: Iterable[Block], input_size: Size) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(blocks)
        self.input_size = input_size

    def compute_activations(self, images: Tensor) -> list[Tensor]:
        """Return the output of every block."""
        outputs: list[Tensor] = []
        for block in self.blocks:
            outputs.append(block(outputs[-1] if outputs else images, outputs))
        return outputs

    def forward(self, images: Tensor) -> Tensor:
        return self.compute_activations(images)[-1].flatten(1)


def load_backbone(config: NeuralConfig) -> list[Block]:
    """Return the stem and the first blocks of a pretrained timm model."""
    model = _load_pretrained_model(config)
    if not all(hasattr(model, part) for part in ("conv_stem", "bn1", "blocks")):
        raise InputError(f"backbone must be one of timm's MobileNets; got {config.backbone!r}")
    blocks = list(chain.from_iterable(model.blocks))
    block_count = config.backbone_blocks
    if block_count > len(blocks):
        raise InputError(f"backbone_blocks must be at most {len(blocks)}; got {block_count}")
    return convert_module(nn.Sequential(model.conv_stem, model.bn1, *blocks[:block_count]))


def _load_pretrained_model(config: NeuralConfig) -> Any:
    name, path = config.backbone, config.backbone_weights
    if not timm.is_model(name):
        raise InputError(f"backbone must be the name of a timm model; got {name!r}")
    if path is not None and not Path(path).is_file():
        raise InputError(f"backbone_weights must be a local file; got {os.fspath(path)!r}")
    overlay = None if path is None else {"file": os.fspath(path)}
    try:
        return timm.create_model(name, pretrained=True, pretrained_cfg_overlay=overlay).eval()
    except Exception as error:  # the hub client and each weight format have their own types
        source = "the Hugging Face hub" if path is None else os.fspath(path)
        cause = str(error).partition("\n")[0]
        raise InputError(
            f"cannot load the weights of {name} from {source} ({cause}); download "
            f"model.safetensors from the hub's repository timm/{name}, and pass it as "
            "--backbone-weights"
        ) from error


def convert_module(module: nn.Module) -> list[Block]:
    """Return the blocks that compute the same as `module`, or raise if there are none."""
    traced = fx.symbolic_trace(module)
    blocks: list[Block] = []
    producers: dict[object, int] = {}  # the block whose output each node is
    for node in traced.graph.nodes:
        operation = traced.get_submodule(node.target) if node.op == "call_module" else node.target
        sources = [producers[source] for source in node.all_input_nodes if source in producers]
        if node.op == "placeholder":
            producers[node] = -1
        elif sources and node.op != "output" and operation is not getattr:
            if max(sources) != len(blocks) - 1 or not _append(blocks, operation, node, sources):
                raise InputError(
                    "a backbone may have only convolutions, batch normalization, ReLU and "
                    f"residual additions; got {operation} at {node.name}"
                )
            producers[node] = len(blocks) - 1
    return blocks


def _append(blocks: list[Block], operation: object, node: fx.Node, sources: list[int]) -> bool:
    """Add one operation of the graph to `blocks`, and return whether it is supported."""
    if isinstance(operation, nn.Identity):
        return True
    if isinstance(operation, nn.Conv2d):
        blocks.append(Block(operation))
        is_depthwise = operation.groups == operation.in_channels == operation.out_channels
        return bool((operation.groups == 1 or is_depthwise) and operation.dilation == (1, 1))
    if not blocks or blocks[-1].has_relu:
        return False
    block = blocks[-1]
    if isinstance(operation, nn.ReLU):
        block.has_relu = True
    elif operation is operator.add and len(sources) == 2 and block.residual is None:
        block.residual = min(sources)
    elif operation is nn.functional.batch_norm and block.norm is None:
        block.norm = _copy_batch_norm(node)
    else:
        return False
    return True


def _copy_batch_norm(node: fx.Node) -> nn.BatchNorm2d:
    """Return a plain module for a call that timm's fused normalization makes."""
    owner = node.graph.owning_module
    arguments = node.normalized_arguments(owner, normalize_to_only_use_kwargs=True).kwargs
    state = {
        name: operator.attrgetter(arguments[name].target)(owner)
        for name in ("weight", "bias", "running_mean", "running_var")
    }
    norm = nn.BatchNorm2d(len(state["weight"]), arguments["eps"])
    norm.load_state_dict(state, strict=False)
    return norm.eval()


def build_network(backbone: list[Block], input_size: Size) -> FloatNetwork:
    """Return the backbone followed by a randomly initialized head."""
    for block in backbone[:_FROZEN_BLOCK_COUNT]:
        block.fold_norm()
        block.requires_grad_(False)
    with torch.no_grad():
        body = FloatNetwork(backbone, input_size).eval()
        features = body.compute_activations(torch.zeros(1, 3, *input_size))[-1]
    _, channels, rows, columns = features.shape
    reduction = nn.Conv2d(channels, _HEAD_CHANNELS, 1, bias=False)
    output = nn.Conv2d(_HIDDEN_UNITS, OUTPUT_COUNT, 1)
    output.weight.data *= 0.1
    head = [
        Block(reduction, nn.BatchNorm2d(_HEAD_CHANNELS), has_relu=True),
        Block(nn.Conv2d(_HEAD_CHANNELS, _HIDDEN_UNITS, (rows, columns)), has_relu=True),
        Block(output),
    ]
    return FloatNetwork([*backbone, *head], input_size)


def export_network(network: FloatNetwork, calibration_batches: Iterable[Tensor]) -> Network:
    """Quantize a network. A channel's range is the mean of its maxima over the batches."""
    network.eval()
    maxima, means = [], []
    for images in calibration_batches:
        with torch.no_grad():
            outputs = network.compute_activations(images)
        maxima.append([output.abs().amax((0, 2, 3)) for output in outputs])
        means.append([output.mean((0, 2, 3)) for output in outputs])
    layers = []
    for index, block in enumerate(network.blocks):
        ranges = torch.stack([batch[index] for batch in maxima]).mean(0)
        mean = torch.stack([batch[index] for batch in means]).mean(0)
        layers.append(_fold_block(block, ranges, mean))
    return quantize_network(network.input_size, layers)


def _fold_block(block: Block, output_ranges: Tensor, output_means: Tensor) -> FloatLayer:
    block = deepcopy(block)
    block.fold_norm()
    convolution = block.convolution
    biases = torch.zeros(convolution.out_channels) if convolution.bias is None else convolution.bias
    return FloatLayer(
        weights=convolution.weight.permute(0, 2, 3, 1).numpy(force=True),
        biases=biases.numpy(force=True),
        is_depthwise=convolution.groups > 1,
        stride=convolution.stride[0],
        padding=int(convolution.padding[0]),
        residual=block.residual,
        has_relu=block.has_relu,
        output_ranges=output_ranges.numpy(force=True),
        output_means=output_means.numpy(force=True),
    )
