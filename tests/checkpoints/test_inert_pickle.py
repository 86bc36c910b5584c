"""A pickle is checked before it is loaded: whole ones pass, and damaged numbers do not."""

import io
import pickle
import struct
import zipfile

import pytest

import nbsize
from nbsize.readers.checkpoint import inert_pickle

#: Unchecked, the unpickler clears 256 MiB for it.
FAR = struct.pack("<I", 2**24)


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
@pytest.mark.slow
def test_pickles_in_a_row_are_read_whole(protocol):
    long_text = "r" * (3 * 2**20 if protocol else 999)
    many = [(str(n), n**5, n / 3, True, None) for n in range(30_000)]
    values = [{"many": many, "long": long_text, "huge": 2**3000}, [long_text, 1], "last"]
    file = io.BytesIO(b"".join(pickle.dumps(value, protocol) for value in values))
    assert [inert_pickle.load(file) for _ in values] == values


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"\x80\x02]r" + FAR + b".", "gives an object the number 16,777,216"),
        (b"]p16777216\n.", "gives an object the number 16,777,216"),
        (b"\x80\x04\x8e" + struct.pack("<Q", 2**20) + b"ab.", "truncated"),
        (b"\x80\x04\x8e" + struct.pack("<Q", 2**40) + b"ab.", "an item of 1,099,511,627,785 bytes"),
        (b"\x80\x04\x95" + struct.pack("<Q", 2**20) + b"].", "before its last frame"),
        (b"\x80\x04\x95" + struct.pack("<Q", 3) + b"]Jar" + FAR + b".", "wrong length"),
        (b"\x80\x02\x82\x01.", "not an opcode"),
        (b"\x80\x02cos\nsys", "has no end"),
    ],
)
def test_damaged_numbers_are_refused(data, cause):
    with pytest.raises(pickle.UnpicklingError, match=cause):
        inert_pickle.load(io.BytesIO(data))


def test_a_checkpoint_is_checked_too(tmp_path):
    with zipfile.ZipFile(tmp_path / "model.pt", "w") as archive:
        archive.writestr("model/data.pkl", b"\x80\x02}r" + FAR + b".")
    with pytest.raises(ValueError, match=r"damaged .*gives an object the number"):
        nbsize.frame(tmp_path / "model.pt")
