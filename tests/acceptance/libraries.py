"""Runs unmodified libraries on ONNX Runtime and, with that unimportable, on Graphkiln."""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import textwrap
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import samples
from PIL import Image

MINILM, WHISPER = "sentence-transformers/all-MiniLM-L6-v2", "openai/whisper-tiny"
SENTENCES = samples.PROSE.split(". ")


def read_text():
    from rapidocr_onnxruntime import RapidOCR

    page = ((samples.page(640)[0].transpose(1, 2, 0) + 1) * 127.5).astype(np.uint8)
    lines, _ = RapidOCR()(Image.fromarray(page))
    return [[box, text] for box, text, _ in lines], [score for *_, score in lines]


def find_speech():
    import silero_vad
    import torch

    pause = np.zeros(samples.SAMPLE_RATE, np.float32)
    clip = torch.tensor(np.concatenate([pause, samples.voice(3), pause, samples.voice(2), pause]))
    model = silero_vad.load_silero_vad(onnx=True)
    chances = model.audio_forward(clip, samples.SAMPLE_RATE)[0].tolist()
    return silero_vad.get_speech_timestamps(clip, model), chances


def identify_files():
    from magika import Magika

    with open(textwrap.__file__, "rb") as source, open(sys.executable, "rb") as program:
        files = [source.read(), program.read(), json.dumps(samples.PROSE.split()).encode()]
    results = list(map(Magika().identify_bytes, files))
    return [result.output.label for result in results], [result.score for result in results]


def _ranked(model):
    """The nearest sentence to each of some questions, and the sentences' vectors."""
    questions = ["Who got the teapot?", "What did the helper do?", "Did anything break?"]
    asked, known = model.encode(questions), model.encode(SENTENCES, batch_size=4)
    return (asked @ known.T).argmax(1).tolist(), known.tolist()


def embed():
    from sentence_transformers import SentenceTransformer

    return _ranked(SentenceTransformer(MINILM, backend="onnx", model_kwargs={"export": True}))


def quantize_and_embed():
    from sentence_transformers import SentenceTransformer, export_dynamic_quantized_onnx_model

    model = SentenceTransformer(MINILM, backend="onnx", model_kwargs={"export": True})
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        export_dynamic_quantized_onnx_model(model, "avx2", folder)
        file = {"file_name": "onnx/model_quint8_avx2.onnx"}
        return _ranked(SentenceTransformer(folder, backend="onnx", model_kwargs=file))


def transcribe():
    from optimum.onnxruntime import ORTModelForSpeechSeq2Seq
    from transformers import AutoProcessor

    processor = AutoProcessor.from_pretrained(WHISPER)
    model = ORTModelForSpeechSeq2Seq.from_pretrained(WHISPER, export=True)
    clip = processor(samples.voice(5), sampling_rate=samples.SAMPLE_RATE, return_tensors="pt")
    length = {"min_new_tokens": 16, "max_new_tokens": 16}
    result = model.generate(**clip, **length, output_scores=True, return_dict_in_generate=True)
    chances = [scores.softmax(-1).max().item() for scores in result["scores"]]
    return processor.batch_decode(result["sequences"][0]), chances


def classify_text():
    import onnxruntime
    from skl2onnx import to_onnx
    from skl2onnx.common.data_types import StringTensorType
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline

    vectorizer = TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True)
    pipeline = make_pipeline(vectorizer, LogisticRegression(C=100))
    pipeline.fit(SENTENCES, [("clay", "fire", "pots")[i % 3] for i in range(len(SENTENCES))])
    options = {TfidfVectorizer: {"locale": "C"}}  # Its default may not be installed.
    model = to_onnx(pipeline, initial_types=[("x", StringTensorType([None]))], options=options)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    texts = np.array([*textwrap.wrap(samples.PROSE, 50), "", "Nothing known!"], object)
    labels, chances = session.run(None, {"x": texts})
    return labels.tolist(), [[*each.values()] for each in chances]


class Task(NamedTuple):
    run: Callable
    tolerance: float = 2e-4
    # Whether it takes the quantizer from ONNX Runtime's package, which must then be importable.
    quantizes: bool = False


TASKS = {
    "rapidocr-onnxruntime": Task(read_text),
    "silero-vad": Task(find_speech),
    "magika": Task(identify_files),
    "sentence-transformers": Task(embed),
    # Each rounding to 8 bits magnifies those before it. ONNX Runtime's optimizer alone moves these
    # vectors by 0.009, and quantizing moves them by 0.033.
    "sentence-transformers-quantized": Task(quantize_and_embed, 0.025, quantizes=True),
    "optimum-whisper": Task(transcribe),
    "tf-idf": Task(classify_text),
}


def work(library, engine):
    task = TASKS[library]
    if engine == "graphkiln":
        if not task.quantizes:
            sys.modules["onnxruntime"] = None  # Importing the real one now fails.
        import graphkiln.compat.onnxruntime

        graphkiln.compat.onnxruntime.install()
    with contextlib.redirect_stdout(sys.stderr):
        results = task.run()
    print(json.dumps(results))
    assert sys.modules["onnxruntime"].InferenceSession.__module__.startswith(engine)
    if not task.quantizes:
        with open("/proc/self/maps") as maps:
            assert ("onnxruntime_pybind11_state" in maps.read()) == (engine == "onnxruntime")


def results_of(library, engine):
    """The exporters warn at length, which shows only if something fails."""
    words = [sys.executable, __file__, library, "--on", engine]
    done = subprocess.run(words, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{done.stderr}\n{library} failed on {engine}")
    return json.loads(done.stdout)


def main(libraries):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    failed = False
    for library in libraries:
        ours, our_scores = results_of(library, "graphkiln")
        theirs, scores = results_of(library, "onnxruntime")
        gap = np.abs(np.subtract(our_scores, scores)).max() if ours == theirs else np.inf
        failed |= not (ours and gap <= TASKS[library].tolerance)
        verdict = "the same" if ours == theirs else "DIFFERENT"
        print(f"{library}: {len(ours)} results, {verdict}; scores within {gap:.1e}; {ours[:3]}")
    return failed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("libraries", nargs="*", help=f"among {', '.join(TASKS)}")
    parser.add_argument("--on", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    names = arguments.libraries or [*TASKS]
    if unknown := names - TASKS.keys():
        parser.error(f"there is no {min(unknown)}")
    sys.exit(work(*names, arguments.on) if arguments.on else main(names))
