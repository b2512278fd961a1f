"""Generalizes the baseline's tuned workloads from the paper's network to any convolution stack.

Uses the same optimizations: bf16 if the CPU supports it, channels-last, `torch.compile`, a cached layer 1,
masks from random bytes, the faster of two batch sizes, and cropping to the receptive fields of center units.
"""

import argparse
import json
import math
import sys
from collections.abc import Callable
from itertools import chain, pairwise
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional


class ConvStack(nn.Module):
    def __init__(
        self, groups: list[list[int]], image_size: int, channel_count: int, dropout_rate: float
    ) -> None:
        super().__init__()
        self.widths = [channel_count, *chain.from_iterable(groups)]
        self.has_pooling = [index == len(group) - 1 for group in groups for index in range(len(group))]
        self.feature_map_sizes = [
            image_size >> sum(self.has_pooling[:layer]) for layer in range(len(self.has_pooling) + 1)
        ]
        self.conv = nn.ModuleList(
            nn.Conv2d(*channel_counts, 3, padding=1) for channel_counts in pairwise(self.widths)
        )
        self.norm = nn.ModuleList(nn.BatchNorm2d(width, eps=1e-3) for width in self.widths[1:])
        self.head = nn.Linear(self.widths[-1] * self.feature_map_sizes[-1] ** 2, 10)
        self.keep_threshold = round(256 * dropout_rate)
        # For each layer, the half-open pixel range of its feature map that the last center unit depends on.
        self.receptive_field = [(self.feature_map_sizes[-2] // 2, self.feature_map_sizes[-2] // 2 + 1)]
        for layer in reversed(range(len(self.has_pooling) - 1)):
            stride = 2 if self.has_pooling[layer] else 1
            start, end = self.get_input_range(layer + 1, 0)
            self.receptive_field.insert(0, (stride * start, stride * end))

    def get_input_range(self, layer: int, index: int) -> tuple[int, int]:
        start, end = self.receptive_field[index]
        return max(start - 1, 0), min(end + 1, self.feature_map_sizes[layer])

    def compute_output(self, layer: int, activations: Tensor) -> Tensor:
        normalized: Tensor = self.norm[layer](activations)
        return functional.max_pool2d(normalized, 2) if self.has_pooling[layer] else normalized

    def compute_stem(self, images: Tensor) -> Tensor:
        return self.compute_output(0, self.conv[0](images).relu())

    def apply_dropout(self, values: Tensor, noise: Tensor) -> Tensor:
        return values * (
            (noise >= self.keep_threshold).to(values.dtype) * (256 / (256 - self.keep_threshold))
        )

    def compute_logits(self, values: Tensor, noise: list[Tensor]) -> Tensor:
        for layer in range(1, len(self.has_pooling)):
            values = self.compute_output(
                layer, self.conv[layer](self.apply_dropout(values, noise[layer - 1])).relu()
            )
        logits: Tensor = self.head(values.flatten(1))
        return logits

    def compute_centers(self, stem_output: Tensor, noise: list[Tensor]) -> Tensor:
        first, last = self.get_input_range(1, 1)
        values, center_units = stem_output[:, :, first:last, first:last], []
        for layer, conv in enumerate(self.conv[1:], start=1):
            assert isinstance(conv, nn.Conv2d)
            (start, end), (first, last) = self.receptive_field[layer], self.get_input_range(layer, layer)
            values, zero_padding = (
                self.apply_dropout(values, noise[layer - 1]),
                (first - start + 1, end + 1 - last),
            )
            padding = min(zero_padding)
            if zero_padding[0] != zero_padding[1]:
                values = functional.pad(values, 2 * [zero_padding[0] - padding, zero_padding[1] - padding])
            values = functional.conv2d(values, conv.weight, conv.bias, padding=padding).relu()
            center_units.append(
                values[
                    :,
                    :,
                    self.feature_map_sizes[layer] // 2 - start,
                    self.feature_map_sizes[layer] // 2 - start,
                ]
            )
            values = self.compute_output(layer, values) if layer + 1 < len(self.has_pooling) else values
        return torch.cat(center_units, 1)

    def generate_noise(self, batch_size: int, is_cropped: bool) -> list[Tensor]:
        masks = []
        for layer in range(1, len(self.has_pooling)):
            image_size = (
                len(range(*self.get_input_range(layer, layer)))
                if is_cropped
                else self.feature_map_sizes[layer]
            )
            shape = (batch_size, image_size, image_size, self.widths[layer])
            random_values = torch.empty(-(-math.prod(shape) // 8), dtype=torch.int64).random_(-(2**63), None)
            masks.append(random_values.view(torch.uint8)[: math.prod(shape)].view(shape).permute(0, 3, 1, 2))
        return masks


def create_sampling_step(
    model: ConvStack, batch_size: int, use_bf16: bool, is_cropped: bool
) -> Callable[[], object]:
    dtype = torch.bfloat16 if use_bf16 else torch.float32
    model.to(dtype=dtype, memory_format=torch.channels_last).eval()  # type: ignore[call-overload]
    stem_output = model.compute_stem(
        torch.randn(1, model.widths[0], model.feature_map_sizes[0], model.feature_map_sizes[0], dtype=dtype)
    ).detach()
    run_trials = torch.compile(
        model.compute_centers if is_cropped else model.compute_logits,
        options={"freezing": True},
        dynamic=False,
    )
    return torch.no_grad()(lambda: run_trials(stem_output, model.generate_noise(batch_size, is_cropped)))


def create_training_step(
    model: ConvStack, batch_size: int, use_bf16: bool, augment: Callable[[Tensor], Tensor]
) -> Callable[[], object]:
    model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-4, weight_decay=2e-4, fused=True)
    images = torch.randn(batch_size, model.widths[0], model.feature_map_sizes[0], model.feature_map_sizes[0])
    labels = torch.randint(10, (batch_size,))

    @torch.compile(dynamic=False)
    def forward(warped_images: Tensor, noise: list[Tensor]) -> Tensor:
        with torch.autocast("cpu", torch.bfloat16, enabled=use_bf16):
            return model.compute_logits(model.compute_stem(warped_images), noise).float()

    def run_step() -> None:
        logits = forward(
            augment(images).contiguous(memory_format=torch.channels_last),
            model.generate_noise(batch_size, False),
        )
        optimizer.zero_grad()
        torch.autograd.backward(functional.cross_entropy(logits, labels))
        optimizer.step()

    return run_step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=["centres-tuned", "logits-tuned", "train-tuned"])
    parser.add_argument(
        "shape", type=json.loads, help="[groups, image size, channel count, dropout rate, batch size]"
    )
    parser.add_argument("--peer", type=Path, required=True)
    args = parser.parse_args()
    sys.path.insert(0, str(args.peer))
    baseline, cpu = __import__("bench"), torch.device("cpu")
    *shape, batch_size = args.shape
    use_bf16, is_training = baseline.has_bfloat16(cpu), args.workload == "train-tuned"
    # Registers the workload, so that the baseline's timing loop runs it.
    baseline.WORKLOADS["shaped"] = lambda _, batch_size: (
        create_training_step(ConvStack(*shape), batch_size, use_bf16, baseline.augment)
        if is_training
        else create_sampling_step(ConvStack(*shape), batch_size, use_bf16, args.workload == "centres-tuned")
    )
    print(max(baseline.rate("shaped", cpu, size, 3) for size in ([batch_size] if is_training else [20, 50])))


if __name__ == "__main__":
    main()
