"""Files that are not binary ONNX: the text forms, which load, and others, which are named."""

import json
import re
from typing import TYPE_CHECKING

from graphkiln._base.imports import importing
from graphkiln._base.names import printable
from graphkiln.errors import ModelError

if TYPE_CHECKING:
    import onnx

HEAD = 512  # So many bytes tell every format here.
_LONGEST_COMPLAINT = 300

_UNPACK = "unpack it, and load the .onnx file"
_EXPORT = "export the model to ONNX"
# What a file starts with, what it is then, and what to do.
_SIGNATURES = (
    (rb"....ORTM", "in ONNX Runtime's .ort format", "load the .onnx file that it was made from"),
    (rb"\x1f\x8b", "compressed with gzip", _UNPACK),
    (rb"BZh[1-9]", "compressed with bzip2", _UNPACK),
    (rb"\xfd7zXZ\0", "compressed with xz", _UNPACK),
    (rb"\x28\xb5\x2f\xfd", "compressed with zstd", _UNPACK),
    (rb"\x04\x22\x4d\x18", "compressed with LZ4", _UNPACK),
    (rb"7z\xbc\xaf\x27\x1c", "a 7z archive", _UNPACK),
    (rb"Rar!\x1a\x07", "a RAR archive", _UNPACK),
    (rb".{257}ustar(  )?\0", "a tar archive", _UNPACK),
    (
        rb"PK\x03\x04.{26}[^/]*/(data\.pkl|data/|archive_format)|\x80\x02\x8a\x0al\xfc\x9cF",
        "a PyTorch file",
        "load it in PyTorch, and pass on the result of torch.onnx.export",
    ),
    (rb"PK(\x03\x04|\x05\x06)", "a zip archive", _UNPACK),
    (rb"....TFL3", "a TensorFlow Lite model", _EXPORT),
    (rb"GGUF", "a GGUF file", _EXPORT),
    (rb"\x89HDF", "an HDF5 file", _EXPORT),
    (rb'....\0{4}\{ *"', "a safetensors file, which holds only weights", _EXPORT),
    (rb"version https://git-lfs", "a Git LFS pointer", "`git lfs pull` fetches the model itself"),
    (
        rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype html|html)",
        "an HTML page",
        "download the raw file, not the page that shows it",
    ),
)


def mistaken_for_model(head: bytes) -> str | None:
    """What the file that starts so is instead, and what to do."""
    found = (row for row in _SIGNATURES if re.match(row[0], head, re.DOTALL))
    return next((f"it is {what}; {remedy}" for _, what, remedy in found), None)


def is_text(head: bytes) -> bool:
    """Most of protobuf's tags are control characters, so no binary model passes."""
    text = head.decode(json.detect_encoding(head), "replace")
    return bool(text) and not re.search(r"[\0-\x08\x0e-\x1f]", text)


def parse_text(data: bytes) -> "onnx.ModelProto":
    """A model in any text form that `onnx.save` writes. The contents tell which, not a suffix."""
    if mistake := mistaken_for_model(data[:HEAD]):
        raise ModelError(mistake)
    with importing:
        import onnx.parser
        from google.protobuf import json_format, text_format

    form, model = "UTF-8", onnx.ModelProto()
    try:
        text = data.decode(json.detect_encoding(data))
        start = re.search(r"^[ \t]*([^\s#/].{0,200})", text, re.MULTILINE)
        if start and start[1].startswith(("{", "[")):
            form = "ONNX's JSON form"
            json_format.Parse(text, model)
        elif start and re.match(r"<|\w+ *\(", start[1]):
            form = "ONNX's textual syntax"
            model = onnx.parser.parse_model(text)
        else:
            form = "ONNX's protobuf text form"
            text_format.Parse(text, model)
    except MemoryError:
        raise
    except Exception as error:  # The three parsers share no class of errors.
        raise ModelError(f"it is text, but not valid as {form}: {_complaint(error)}") from None
    return model


def _complaint(error: Exception) -> str:
    """A parser quotes the whole line, which may hold all the weights."""
    first = error.args[0] if error.args else ""
    text = first.decode(errors="replace") if isinstance(first, bytes) else str(error)
    text, half = " ".join(text.split()), _LONGEST_COMPLAINT // 2
    return printable(text if len(text) <= 2 * half else f"{text[:half]} ... {text[-half:]}")
