"""Suite models after ONNX Runtime's quantizers, each at its default settings."""

import numpy as np
import onnx
from suite import Entry, next_token, obtain, picture


def static_resnet(path):
    from onnxruntime.quantization import CalibrationDataReader, quantize_static

    model, inputs = obtain("resnet50")
    scene = np.load(inputs)["pixel_values"]
    views = ({"pixel_values": np.rot90(scene, turns, (2, 3)).copy()} for turns in range(4))

    class Views(CalibrationDataReader):
        def get_next(self):
            return next(views, None)

    quantize_static(onnx.load(model), path, Views())


def four_bit_smollm(path):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(onnx.load(obtain("smollm2")[0]))
    quantizer.process()
    onnx.save(quantizer.model.model, path)


QUANTIZED = {
    "resnet50-qdq": Entry(static_resnet, picture, 0.97),
    "smollm2-4bit": Entry(four_bit_smollm, next_token),
}
