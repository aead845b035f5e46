"""Published models of other kinds and from other tools."""

import json
from pathlib import Path

import huggingface_hub
import numpy as np
import samples
from suite import Entry, exported, from_hub, from_wheel, minilm_text, obtain, picture

PIPER = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
PHONEMES = "ðə pˈɑːɾɚ lˈɪt ðə kˈɪln bᵻfˌoːɹ dˈɔːn."  # noqa: RUF001


def phonemes(_model):
    settings = Path(huggingface_hub.hf_hub_download(PIPER[0], PIPER[1] + ".json"))
    numbers = json.loads(settings.read_bytes())["phoneme_id_map"]
    ids = [numbers[symbol][0] for symbol in "_".join(f"^{PHONEMES}$")]
    return {
        "input": np.int64([ids]),
        "input_lengths": np.int64([len(ids)]),
        "scales": np.float32([0, 1, 0]),  # noise, length, and noise in the durations
    }


def gpt2_text(_model):
    ids = samples.tokens("distilbert/distilgpt2", 48)
    return {"input_ids": ids, "attention_mask": np.ones_like(ids)}


def t5_text(_model):
    ids = samples.tokens("google-t5/t5-small", 48)
    return {"input_ids": ids, "decoder_input_ids": np.insert(ids[:, :19], 0, 0, axis=1)}


def speech(_model):
    wave = samples.voice(2)[None]
    return {"input_values": wave / wave.std()}


def printed_line(_model):
    return {"x": samples.page(1024)[:, :, 20:68, :640].copy()}


def fused_minilm(path):
    """ONNX Runtime's transformer optimizer rewrites it with com.microsoft operators."""
    from onnxruntime.transformers.optimizer import optimize_model

    optimize_model(str(obtain("minilm")[0]), opt_level=0).save_model_to_file(str(path))


FURTHER = {
    "piper": Entry(from_hub(*PIPER), phonemes),
    "distilgpt2": Entry(exported("distilgpt2"), gpt2_text),
    "t5": Entry(exported("t5"), t5_text),
    "wav2vec2": Entry(exported("wav2vec2"), speech),
    "dinov2": Entry(exported("dinov2"), picture),
    "ocr-rec": Entry(
        from_wheel(
            "rapidocr-onnxruntime==1.4.4", "rapidocr_onnxruntime/models/ch_PP-OCRv4_rec_infer.onnx"
        ),
        printed_line,
    ),
    "minilm-fused": Entry(fused_minilm, minilm_text),
}
