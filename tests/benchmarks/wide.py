"""The wide suite: more architectures, shapes and number formats than the core suite has."""

import functools
import shutil

import numpy as np
import onnx
import samples
from suite import (
    CORE,
    SMOLLM2,
    Entry,
    bert_text,
    exported,
    minilm_text,
    next_token,
    obtain,
    picture,
)

seeded = functools.partial(exported, script="seeded.py")


def files_of(name):
    return obtain(name, CORE | WIDE)


def same_as(name):
    def copy(path):
        for file in files_of(name)[0].parent.glob("model.onnx*"):
            shutil.copyfile(file, path.with_name(file.name))

    return copy


def static_mobilenet(path):
    from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_static

    model, inputs = files_of("mobilenetv2")
    scene = np.load(inputs)["pixel_values"]
    views = ({"pixel_values": np.rot90(scene, turns, (2, 3)).copy()} for turns in range(4))

    class Views(CalibrationDataReader):
        def get_next(self):
            return next(views, None)

    settings = {"per_channel": True, "reduce_range": True, "activation_type": QuantType.QUInt8}
    quantize_static(onnx.load(model), path, Views(), **settings)


def float16_minilm(path):
    from onnxruntime.transformers.float16 import convert_float_to_float16
    from onnxruntime.transformers.onnx_model import OnnxModel

    model = convert_float_to_float16(onnx.load(files_of("minilm")[0]), keep_io_types=True)
    OnnxModel(model).save_model_to_file(str(path))  # This sorts the casts into place.


def dynamic_bert(path):
    from onnxruntime.quantization import quantize_dynamic

    model = onnx.load(files_of("bert")[0])
    del model.graph.value_info[:]  # The quantizer transposes weights, and leaves these stale.
    quantize_dynamic(model, path, per_channel=True, reduce_range=True)


def four_bit_smollm(path):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    model = onnx.load(files_of("smollm2")[0])
    quantizer = MatMulNBitsQuantizer(model, block_size=32, accuracy_level=4)
    quantizer.process()
    onnx.save(quantizer.model.model, path)


def labelled_rows():
    from sklearn.datasets import make_classification

    rows, labels = make_classification(4000, 30, n_informative=15, n_classes=3, random_state=0)
    return rows.astype(np.float32), labels


def forest(path):
    from skl2onnx import to_onnx
    from sklearn.ensemble import RandomForestClassifier

    rows, labels = labelled_rows()
    trees = RandomForestClassifier(100, max_depth=8, random_state=0).fit(rows[:2000], labels[:2000])
    onnx.save(to_onnx(trees, rows[:1], options={"zipmap": False}), path)


def unseen_rows(_model):
    return {"X": labelled_rows()[0][2000:]}


def large_picture(_model):
    return {"pixel_values": samples.scene(640)}


def long_text(_model):
    return {"input_ids": np.random.default_rng(0).integers(4096, size=(1, 2048))}


def ragged_texts(_model):
    lengths = (128, 14, 73, 31, 96, 22, 55, 40)
    texts = [minilm_text(None, length) for length in lengths]
    return {
        name: np.stack([np.pad(text[name][0], (0, 128 - text[name].size)) for text in texts])
        for name in texts[0]
    }


def prompt(model, length=256):
    cache = {name: x[:, :, :0] for name, x in next_token(model, 1).items() if "past." in name}
    ids, positions = samples.tokens(SMOLLM2, length), np.arange(length)[None]
    return {"input_ids": ids, "attention_mask": 0 * ids + 1, "position_ids": positions} | cache


def frames(_model):
    return {"frames": np.random.default_rng(0).standard_normal((300, 1, 80), np.float32)}


WIDE = {
    "mobilenetv2": Entry(seeded("mobilenetv2"), picture),
    "mobilenetv2-qdq": Entry(static_mobilenet, picture, 0.97),
    "convnext": Entry(seeded("convnext"), picture),
    "swin": Entry(seeded("swin"), picture),
    "detector": Entry(seeded("detector"), large_picture),
    "deberta": Entry(seeded("deberta"), functools.partial(bert_text, length=256)),
    "causal-2k": Entry(seeded("causal-2k"), long_text),
    "minilm-short": Entry(same_as("minilm"), functools.partial(minilm_text, length=12)),
    "minilm-ragged": Entry(same_as("minilm"), ragged_texts),
    "minilm-fp16": Entry(float16_minilm, minilm_text, 0.9999),
    # ONNX Runtime's optimizer alone moves this result to a cosine of 0.977.
    "bert-int8": Entry(dynamic_bert, bert_text, 0.95),
    "smollm2-q4": Entry(four_bit_smollm, next_token, 0.97),
    "smollm2-q4-prompt": Entry(same_as("smollm2-q4"), prompt, 0.97),
    "forest": Entry(forest, unseen_rows),
    "lstm": Entry(seeded("lstm"), frames),
}
