"""MPS's allocator. The sizes are worked out by hand from ``MPSAllocator.h``."""

import pytest

from nbsize.hardware.allocator import EMPTY_CACHE
from nbsize.hardware.allocator_settings import AllocatorSettings
from nbsize.hardware.metal_heaps import HeapReplays, PlacedBuffers, WholeBuffers

MIB = 2**20
BOTH = pytest.mark.parametrize("allocator", [PlacedBuffers, WholeBuffers])


def requests(text):
    """``a=4`` allocates 4 MiB, ``a`` frees them, and ``!`` empties the cache."""
    words = (word.replace("!", EMPTY_CACHE).partition("=") for word in text.split())
    return [(key, int(float(size) * MIB) if size else None) for key, _, size in words]


def reserved(allocator, text):
    return allocator().replay(requests(text)) / MIB


@BOTH
@pytest.mark.parametrize(
    ("text", "heaps"),
    [
        ("a=1", 8),
        ("a=1 b=2", 8 + 32),
        ("a=10", 1024),
        ("a=10 b=2 c=500", 1024),
        ("a=512 b=512", 2 * 512),
        ("a=400 b=400 c=400", 2 * 1024),
        ("a=640 a b=640", 640),
        ("a=640 a b=768", 640 + 768),
        ("a=640 a ! b=768", 768),
        ("a=640 a b=320 c=320", 640),
    ],
)
def test_which_heaps_are_taken(allocator, text, heaps):
    assert reserved(allocator, text) == heaps


def test_only_the_newer_allocator_joins_freed_buffers():
    text = "a=8 b=8 c=8 d=8 a b e=9"
    assert (reserved(PlacedBuffers, text), reserved(WholeBuffers, text)) == (32, 64)


def test_a_buffer_in_use_keeps_its_neighbours_apart():
    assert reserved(PlacedBuffers, "a=8 b=8 c=8 d=8 a c e=9") == 64


def test_only_the_newer_allocator_rounds_to_a_thirty_second():
    text = "a=1025 a b=1030"
    assert (reserved(PlacedBuffers, text), reserved(WholeBuffers, text)) == (1056, 1026 + 1030)


def test_a_job_needs_its_cache_too_in_the_worse_allocator():
    replays = HeapReplays(requests("a=1025 a b=1030"), AllocatorSettings(), 1030 * MIB)
    assert replays.least_capacity() == replays.unhurried == (1026 + 1030) * MIB
