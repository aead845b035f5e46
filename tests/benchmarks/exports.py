"""Stock `torch.onnx.export` output for the suite's models that are published without an .onnx file.

Usage: python exports.py NAME OUTPUT.onnx
"""

import sys

import torch
import transformers

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


class FirstOutput(torch.nn.Module):
    """Calls a transformers model by keyword and returns a tensor rather than its output record."""

    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *tensors):
        return self.model(**dict(zip(self.names, tensors, strict=True)))[0]


class CachedDecoder(torch.nn.Module):
    """A causal language model with its key/value cache as plain inputs and outputs."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask, position_ids, past):
        cache = transformers.DynamicCache(config=self.model.config)
        for layer in range(len(past) // 2):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        result = self.model(
            input_ids, attention_mask, position_ids, past_key_values=cache, use_cache=True
        )
        layers = result.past_key_values.layers
        return result.logits, *(t for layer in layers for t in (layer.keys, layer.values))


def export(model, path, **inputs):
    torch.onnx.export(
        FirstOutput(model, list(inputs)).eval(),
        tuple(inputs.values()),
        path,
        input_names=list(inputs),
        output_names=["output"],
        opset_version=18,
    )


def trace(model, path, **inputs):
    """The older, TorchScript exporter, with every input's axes left free."""
    torch.onnx.export(
        FirstOutput(model, list(inputs)).eval(),
        tuple(inputs.values()),
        path,
        input_names=list(inputs),
        output_names=["output"],
        dynamic_axes={name: {0: "batch", 1: f"{name}_length"} for name in inputs},
        opset_version=14,
        dynamo=False,
    )


def resnet18(path):
    torch.manual_seed(0)
    config = transformers.ResNetConfig(
        layer_type="basic", depths=[2, 2, 2, 2], hidden_sizes=[64, 128, 256, 512], num_labels=1000
    )
    model = transformers.ResNetForImageClassification(config)
    export(model, path, pixel_values=torch.zeros(1, 3, 224, 224))


def resnet50(path):
    model = transformers.ResNetForImageClassification.from_pretrained("microsoft/resnet-50")
    export(model, path, pixel_values=torch.zeros(1, 3, 224, 224))


def bert(path):
    model = transformers.BertModel.from_pretrained("google-bert/bert-base-uncased")
    tokens = torch.ones(1, 128, dtype=torch.int64)
    export(model, path, input_ids=tokens, attention_mask=tokens.clone())


def vit(path):
    model = transformers.ViTForImageClassification.from_pretrained("google/vit-base-patch16-224")
    export(model, path, pixel_values=torch.zeros(1, 3, 224, 224))


def whisper_enc(path):
    model = transformers.WhisperModel.from_pretrained("openai/whisper-tiny").encoder
    export(model, path, input_features=torch.zeros(1, 80, 3000))


def smollm2(path):
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    config = model.config
    slots = [f"{n}.{kind}" for n in range(config.num_hidden_layers) for kind in ("key", "value")]
    past = [torch.zeros(2, config.num_key_value_heads, 5, config.head_dim) for _ in slots]
    ids = torch.ones(2, 3, dtype=torch.int64)
    free = {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}
    cached = {0: torch.export.Dim.DYNAMIC, 2: torch.export.Dim.DYNAMIC}
    torch.onnx.export(
        CachedDecoder(model).eval(),
        (ids, torch.ones(2, 8, dtype=torch.int64), ids.clone(), past),
        path,
        input_names=["input_ids", "attention_mask", "position_ids", *(f"past.{s}" for s in slots)],
        output_names=["logits", *(f"present.{s}" for s in slots)],
        dynamic_shapes=(free, free, free, [cached] * len(slots)),
        opset_version=18,
    )


def distilgpt2(path):
    model = transformers.GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2", use_cache=False)
    tokens = torch.ones(2, 5, dtype=torch.int64)
    trace(model, path, input_ids=tokens, attention_mask=tokens.clone())


def t5(path):
    model = transformers.T5ForConditionalGeneration.from_pretrained(
        "google-t5/t5-small", use_cache=False
    )
    tokens = torch.ones(2, 5, dtype=torch.int64)
    trace(model, path, input_ids=tokens, decoder_input_ids=tokens[:, :3].clone())


def wav2vec2(path):
    model = transformers.Wav2Vec2ForCTC.from_pretrained("facebook/wav2vec2-base-960h")
    trace(model, path, input_values=torch.zeros(2, 4000))


def dinov2(path):
    model = transformers.Dinov2Model.from_pretrained("facebook/dinov2-small")
    export(model, path, pixel_values=torch.zeros(1, 3, 224, 224))


if __name__ == "__main__":
    name, output = sys.argv[1:]
    exporters = (resnet18, resnet50, bert, vit, whisper_enc, smollm2)
    exporters += (distilgpt2, t5, wav2vec2, dinov2)
    {f.__name__: f for f in exporters}[name.replace("-", "_")](output)
