"""Names a file that nbsize does not read, so that an error can say what to do with it."""

from pathlib import Path

#: Formats of weights that have no mark at their start, or that a folder's listing should tell.
NAMES_BY_SUFFIX = {
    ".onnx": "ONNX",
    ".onnx_data": "ONNX",
    ".ort": "ONNX Runtime",
    ".tflite": "TensorFlow Lite",
    ".pb": "TensorFlow",
    ".h5": "HDF5",
    ".keras": "Keras",
    ".msgpack": "Flax",
    ".npy": "NumPy",
    ".npz": "NumPy",
    ".mlmodel": "Core ML",
    ".engine": "TensorRT",
    ".pte": "ExecuTorch",
    ".pt2": "torch.export",
    ".ot": "tch-rs",
    ".nemo": "NeMo",
    ".pdparams": "PaddlePaddle",
}
_OLD_GGML = "it is GGML, which came before GGUF. Convert it to GGUF."
_CAUSES_BY_START = {
    b"version https://git-lfs": "it is a Git LFS pointer, not the file itself. Run `git lfs pull`.",
    b"lmgg": _OLD_GGML,
    b"fmgg": _OLD_GGML,
    b"tjgg": _OLD_GGML,
    b"\x89HDF": "it is HDF5. If it holds a Keras model, load that and size the model.",
    b"\x1f\x8b": "it is compressed with gzip. Unpack it first.",
    b"\x28\xb5\x2f\xfd": "it is compressed with zstd. Unpack it first.",
    b"\xfd7zXZ": "it is compressed with xz. Unpack it first.",
    b"BZh": "it is compressed with bzip2. Unpack it first.",
    b"<": "it is a web page or XML, which a failed download often leaves.",
}
_PLAIN_PICKLE = (
    "it is a plain pickle, which torch.save did not write. If it is a memory snapshot, pass it to "
    "nbsize.allocations or nbsize.timeline."
)


def format_by_name(path: Path) -> str | None:
    if path.suffix.startswith(".data-0"):
        return "TensorFlow"
    if path.name.startswith("openvino_") and path.suffix == ".bin":
        return "OpenVINO"
    return NAMES_BY_SUFFIX.get(path.suffix.lower())


def not_read(name: str) -> str:
    return f"it is in the {name} format. nbsize reads safetensors, GGUF and torch's checkpoints."


def what_it_is(path: Path, head: bytes) -> str:
    if not head:
        return "it is empty."
    if len(head) <= 8:
        return f"it has only {len(head)} bytes, so it is truncated or not a checkpoint."
    if head[257:262] == b"ustar":
        return "it is a tar archive. Unpack it, or if an early torch wrote it, save it again."
    for start, cause in _CAUSES_BY_START.items():
        if head.startswith(start):
            return cause
    if name := format_by_name(path):
        return not_read(name)
    if head.startswith(b"\x80"):
        return _PLAIN_PICKLE
    if path.suffix == ".json":
        return "it is not a shard index, which is JSON that starts with a brace."
    return "it is not a safetensors file, a GGUF file, a torch.save file or a shard index."
