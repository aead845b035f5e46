"""The suite's models on larger inputs."""

import shutil

import numpy as np
import samples
from suite import Entry, exported, minilm_text, next_token, obtain

BATCH = 8


def same_as(name):
    def copy(path):
        for file in obtain(name)[0].parent.glob("model.onnx*"):
            shutil.copyfile(file, path.with_name(file.name))

    return copy


def pictures(_model):
    wide = samples.scene(224 + 16 * BATCH)
    crops = [wide[:, :, :224, 16 * i : 16 * i + 224] for i in range(BATCH)]
    return {"pixel_values": np.concatenate(crops)}


def texts(model):
    one = minilm_text(model)
    return {k: np.concatenate([np.roll(v, i) for i in range(BATCH)]) for k, v in one.items()}


def prompt(model, length=256):
    feeds = {name: x[:, :, :0] for name, x in next_token(model).items() if name.startswith("past.")}
    ids = samples.tokens("HuggingFaceTB/SmolLM2-135M-Instruct", length)
    positions = np.arange(length)[None]
    return feeds | {
        "input_ids": ids,
        "attention_mask": np.ones_like(ids),
        "position_ids": positions,
    }


VARIANTS = {
    "resnet50-batch8": Entry(exported("resnet50-batch8"), pictures),
    "minilm-batch8": Entry(same_as("minilm"), texts),
    "smollm2-prompt": Entry(same_as("smollm2"), prompt),
}
