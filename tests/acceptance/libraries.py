"""Runs unmodified libraries on ONNX Runtime and, with that unimportable, on Graphkiln."""

import json
import os
import subprocess
import sys
import textwrap

import numpy as np
import samples
from PIL import Image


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


TASKS = {"rapidocr-onnxruntime": read_text, "silero-vad": find_speech, "magika": identify_files}


def work(library, engine):
    if engine == "graphkiln":
        sys.modules["onnxruntime"] = None  # Importing the real one now fails.
        import graphkiln.compat.onnxruntime

        graphkiln.compat.onnxruntime.install()
    print(json.dumps(TASKS[library]()))
    with open("/proc/self/maps") as maps:
        assert ("onnxruntime_pybind11_state" in maps.read()) == (engine == "onnxruntime")


def main():
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    failed = False
    for library in TASKS:
        (ours, our_scores), (theirs, scores) = (
            json.loads(subprocess.check_output([sys.executable, __file__, library, engine]))
            for engine in ("graphkiln", "onnxruntime")
        )
        gap = np.abs(np.subtract(our_scores, scores)).max() if ours == theirs else np.inf
        failed |= not (ours and gap <= 2e-4)
        verdict = "the same" if ours == theirs else "DIFFERENT"
        print(f"{library}: {len(ours)} results, {verdict}; scores within {gap:.1e}; {ours[:3]}")
    return failed


if __name__ == "__main__":
    sys.exit(work(*sys.argv[1:]) if sys.argv[1:] else main())
