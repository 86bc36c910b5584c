"""Files that claim more than any model has are refused, by a process with little memory."""

import json
import pickle
import struct
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import nbsize

GIB = 2**30
#: Prints how each file is answered, with half a GiB of address space to spare.
READER = """
import resource, sys
import nbsize.api.frames, nbsize.api.peaks, nbsize, pandas
pandas.array(["warm"], dtype="string")
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**29,) * 2)
for path in sys.argv[1:]:
    try:
        (nbsize.timeline if path.endswith(".pickle") else nbsize.frame)(path)
        print("read")
    except ValueError as error:
        print(error)
"""


def sparse(head, tail=b"", size=4 * GIB):
    def write(path):
        with path.open("wb") as file:
            file.write(head)
            file.truncate(size)
            file.seek(size - len(tail))
            file.write(tail)

    return write


def whole(make):
    return lambda path: path.write_bytes(make())


def gguf(tensors, settings, rest=b""):
    return sparse(b"GGUF" + struct.pack("<IQQ", 3, tensors, settings) + rest)


def gguf_array(kind, count):
    return gguf(0, 1, struct.pack("<Q", 1) + b"k" + struct.pack("<IIQ", 9, kind, count))


def safetensors(make):
    return whole(lambda: struct.pack("<Q", len(header := make())) + header)


def deep_keys():
    empty = {"dtype": "F32", "shape": [0], "data_offsets": [0, 0]}
    return json.dumps({f"{n}{'.a' * 100}": empty for n in range(6_000)}).encode()


def zipped_lists(path):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("m/data.pkl", b"\x80\x02" + b"]" * 2**25 + b".")


def repeated_events():
    events = [{"action": "alloc", "addr": 0, "size": 1}] * 10_000
    return pickle.dumps({"segments": [], "device_traces": [events] * 10_000})


LONG_BYTES = b"\x80\x04\x8e" + struct.pack("<Q", GIB - 12)
FILES = {
    "words.gguf": (gguf_array(8, 2**28), "268,435,456 strings"),
    "arrays.gguf": (gguf_array(9, 2**28), "268,435,456 nested arrays"),
    "tensors.gguf": (gguf(2**28, 0), "268,435,456 tensors"),
    "settings.gguf": (gguf(0, 2**28), "268,435,456 settings"),
    "lists.safetensors": (safetensors(lambda: b'{"a":[' + b"[]," * 10**7 + b"0]}"), "values"),
    "name.safetensors": (safetensors(lambda: b'{"' + b"." * 10**6 + b'":0}'), "characters"),
    "deep.safetensors": (safetensors(deep_keys), "more than 500,000 layers"),
    "index.json": (whole(lambda: b'{"weight_map":[' + b"{}," * 10**7 + b"0]}"), "values"),
    "lists.pt": (zipped_lists, "too many objects"),
    "huge.pickle": (sparse(b"\x80\x04", b"."), "oversized"),
    "cut.pickle": (sparse(b"\x80\x04", size=GIB), "does not end"),
    "string.pickle": (sparse(LONG_BYTES, b".", GIB), "an item of"),
    "sets.pickle": (whole(lambda: b"\x80\x04" + b"\x8f" * 10**7 + b"."), "too many objects"),
    "repeats.pickle": (whole(repeated_events), "100,010,000 entries"),
}


@pytest.mark.skipif(sys.platform != "linux", reason="The cap on memory is Linux's.")
@pytest.mark.slow
def test_files_are_refused_under_a_cap_on_memory(tmp_path):
    for name, (write, _) in FILES.items():
        write(tmp_path / name)
    command = [sys.executable, "-c", READER, *(str(tmp_path / name) for name in FILES)]
    answers = subprocess.check_output(
        command, text=True, cwd=Path(__file__).parents[2], timeout=300
    )
    for answer, (name, (_, cause)) in zip(answers.splitlines(), FILES.items(), strict=True):
        assert cause in answer, name


def test_a_shard_that_claims_a_million_others(tmp_path):
    header = json.dumps({"w": {"dtype": "F32", "shape": [0], "data_offsets": [0, 0]}})
    safetensors(header.encode)(tmp_path / "m-000001-of-999999.safetensors")
    with pytest.raises(ValueError, match="999,999 shards"):
        nbsize.frame(tmp_path)


def test_gguf_type_42_has_64_weights_in_18_bytes(tmp_path):
    """As ggml's ``block_q2_0`` has. The three blocks are padded to 64 bytes in the file."""
    name = b"blk.0.ffn_up.weight"
    header = b"GGUF" + struct.pack("<IQQQ", 3, 1, 0, len(name)) + name
    header += struct.pack("<IQQIQ", 2, 64, 3, 42, 0)
    (tmp_path / "model.gguf").write_bytes(header + bytes(-len(header) % 32 + 64))
    layer = nbsize.frame(tmp_path / "model.gguf").iloc[-1]
    assert (layer["dtype"], layer["weight_bytes"]) == ("q2_0", 3 * 18)
