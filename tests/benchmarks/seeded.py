"""Exports the wide suite's architectures, with seeded weights.

Usage: python seeded.py NAME OUTPUT.onnx
"""

import sys

import samples
import torch
import transformers
from exports import FirstOutput, export
from torch import nn


def script(model, path, **inputs):
    """The older, TorchScript exporter, at fixed shapes."""
    names = {"input_names": list(inputs), "output_names": ["output"]}
    torch.onnx.export(
        model.eval(), tuple(inputs.values()), path, **names, opset_version=17, dynamo=False
    )


def calibrated(model, size):
    """Sets the batch norms' statistics from one batch. Otherwise values vanish with depth."""
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1
    scene = torch.tensor(samples.scene(size))
    with torch.no_grad():
        model.train()(torch.cat([scene, scene.flip(1, 2)]))
    return model


def mobilenetv2(path):
    config = transformers.MobileNetV2Config(num_labels=1000)
    model = calibrated(transformers.MobileNetV2ForImageClassification(config), 224)
    export(model, path, pixel_values=torch.zeros(1, 3, 224, 224))


def convnext(path):
    # At the default scale of 1e-6, no block's error could show in the result.
    config = transformers.ConvNextConfig(num_labels=1000, layer_scale_init_value=0.1)
    model = transformers.ConvNextForImageClassification(config)
    script(FirstOutput(model, ["pixel_values"]), path, pixel_values=torch.zeros(1, 3, 224, 224))


def swin(path):
    model = transformers.SwinForImageClassification(transformers.SwinConfig(num_labels=1000))
    script(FirstOutput(model, ["pixel_values"]), path, pixel_values=torch.zeros(1, 3, 224, 224))


def deberta(path):
    config = transformers.DebertaV2Config(
        vocab_size=30522,
        hidden_size=384,
        intermediate_size=1536,
        num_hidden_layers=6,
        num_attention_heads=6,
        relative_attention=True,
        position_buckets=256,
        pos_att_type=["p2c", "c2p"],
        position_biased_input=False,
    )
    tokens = torch.ones(1, 256, dtype=torch.int64)
    export(transformers.DebertaV2Model(config), path, input_ids=tokens, attention_mask=tokens + 0)


def causal_2k(path):
    config = transformers.LlamaConfig(
        vocab_size=4096,
        hidden_size=512,
        intermediate_size=1408,
        num_hidden_layers=4,
        num_attention_heads=8,
        num_key_value_heads=2,
        use_cache=False,
    )
    export(transformers.LlamaModel(config), path, input_ids=torch.ones(1, 2048, dtype=torch.int64))


def lstm(path):
    model = FirstOutput(nn.LSTM(80, 256, num_layers=2, bidirectional=True), ["input"])
    script(model, path, frames=torch.zeros(300, 1, 80))


def conv(channels, filters, taps=3, stride=1):
    plain = nn.Conv2d(channels, filters, taps, stride, taps // 2, bias=False)
    return nn.Sequential(plain, nn.BatchNorm2d(filters), nn.SiLU())


class Stage(nn.Module):
    """A cross-stage partial block: half the channels pass bottlenecks, and all steps are joined."""

    def __init__(self, channels, filters, depth=1, residual=False):
        super().__init__()
        half, self.residual = filters // 2, residual
        self.enter, self.leave = conv(channels, filters, 1), conv((2 + depth) * half, filters, 1)
        self.bottlenecks = nn.ModuleList(conv(half, half) + conv(half, half) for _ in range(depth))

    def forward(self, x):
        x = self.enter(x)
        parts = list(x.split(int(x.shape[1]) // 2, 1))
        for bottleneck in self.bottlenecks:
            y = bottleneck(parts[-1])
            parts.append(parts[-1] + y if self.residual else y)
        return self.leave(torch.cat(parts, 1))


class Detector(nn.Module):
    """Has the layers and widths of YOLOv8n: 80 classes, and 16 bins for each side of a box."""

    def __init__(self):
        super().__init__()

        def halving(channels, depth):
            return conv(channels, 2 * channels, stride=2).append(
                Stage(2 * channels, 2 * channels, depth, residual=True)
            )

        def heads(width, outputs):
            return nn.ModuleList(
                conv(channels, width) + conv(width, width).append(nn.Conv2d(width, outputs, 1))
                for channels in (64, 128, 256)
            )

        stem = conv(3, 16, stride=2) + halving(16, 1) + halving(32, 2)
        self.backbone = nn.ModuleList([stem, halving(64, 2), halving(128, 1) + conv(256, 128, 1)])
        self.pyramid = conv(512, 256, 1)
        self.up = nn.ModuleList([Stage(384, 128), Stage(192, 64)])
        self.shrink = nn.ModuleList([conv(64, 64, stride=2), conv(128, 128, stride=2)])
        self.down = nn.ModuleList([Stage(192, 128), Stage(384, 256)])
        self.boxes, self.classes = heads(64, 64), heads(80, 80)

    def forward(self, x):
        maps = [x := part(x) for part in self.backbone]
        pooled = [x] + [x := nn.functional.max_pool2d(x, 5, 1, 2) for _ in range(3)]
        maps[2] = self.pyramid(torch.cat(pooled, 1))
        for level, stage in zip((1, 0), self.up, strict=True):
            enlarged = nn.functional.interpolate(maps[level + 1], scale_factor=2)
            maps[level] = stage(torch.cat([enlarged, maps[level]], 1))
        for level, shrink, stage in zip((1, 2), self.shrink, self.down, strict=True):
            maps[level] = stage(torch.cat([shrink(maps[level - 1]), maps[level]], 1))
        bins, scores = (
            torch.cat([head(x).flatten(2) for head, x in zip(heads, maps, strict=True)], 2)
            for heads in (self.boxes, self.classes)
        )
        chances = bins.reshape(-1, 4, 16, int(bins.shape[2])).transpose(1, 2).softmax(1)
        sides = nn.functional.conv2d(chances, torch.arange(16.0).reshape(1, 16, 1, 1))
        return torch.cat([sides.flatten(1, 2), scores.sigmoid()], 1)


def detector(path):
    script(calibrated(Detector(), 640), path, pixel_values=torch.zeros(1, 3, 640, 640))


if __name__ == "__main__":
    name, output = sys.argv[1:]
    exporters = (mobilenetv2, convnext, swin, deberta, causal_2k, lstm, detector)
    torch.manual_seed(0)
    {f.__name__: f for f in exporters}[name.replace("-", "_")](output)
