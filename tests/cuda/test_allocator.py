"""The replay of the caching allocator, by hand."""

import random
from contextlib import suppress
from itertools import pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import nbsize
from nbsize.hardware.allocator import GRAPH_POOL, MIB, UNLIMITED, CachingAllocator, OutOfMemory
from nbsize.hardware.allocator_settings import parse_settings
from nbsize.hardware.capacity import Replays, _Replayer
from nbsize.hardware.expandable import ExpandableAllocator
from tests.awkward_models import Net

EXPANDABLE = "expandable_segments:True"


def new_allocator(text="", capacity=UNLIMITED, **more):
    parsed = parse_settings("allocator", text)
    cls = ExpandableAllocator if parsed.is_expandable else CachingAllocator
    return cls(parsed, capacity, **more)


def replay(steps, **settings):
    return new_allocator(**settings).replay(steps)


def requests(*steps):
    """``("a", 3)`` allocates 3 MiB, and ``"a"`` frees it."""
    return [(s, None) if isinstance(s, str) else (s[0], int(s[1] * MIB)) for s in steps]


@pytest.mark.parametrize(
    ("steps", "reserved"),
    [
        ([("a", 1), ("b", 1)], 2),
        ([("a", 1), ("b", 1), ("c", 0.001)], 4),
        ([("a", 1.5), ("b", 9), ("c", 9)], 20),
        ([("a", 11)], 12),
        ([("a", 30), "a", ("b", 0.5)], 32),
        ([("a", 30), "a", ("b", 12), ("c", 18)], 30),
        ([("a", 30), "a", ("b", 12), ("c", 18), "b", "c", ("d", 30)], 30),
        ([("a", 30), "a", ("b", 40)], 70),
        ([("a", 40), ("b", 12), "a", "b", ("c", 12), ("d", 40)], 52),
    ],
    ids=[
        "small share a segment",
        "a second small segment",
        "medium share a segment",
        "large round to 2 MiB",
        "pools are separate",
        "a free block is split",
        "neighbours merge",
        "segments do not merge",
        "best fit",
    ],
)
def test_reserved(steps, reserved):
    assert replay(requests(*steps)) == reserved * MIB


def test_blocks_round_to_512_bytes_and_a_small_rest_is_not_split_off():
    allocator = new_allocator()
    allocator.replay(enumerate([1, 513, 11 * MIB]))
    assert [end - start for start, end, _ in allocator.in_use.values()] == [512, 1024, 12 * MIB]


def test_an_empty_tensor_takes_nothing():
    assert replay(requests(("a", 0), ("b", 12), "a")) == 12 * MIB


def test_under_pressure_unused_segments_go_back_but_split_ones_cannot():
    assert replay(requests(("a", 30), "a", ("b", 40)), capacity=50 * MIB) == 40 * MIB
    with pytest.raises(OutOfMemory):
        replay(requests(("a", 30), "a", ("b", 2), ("c", 40)), capacity=50 * MIB)


@pytest.mark.parametrize(("descends", "reserved"), [(False, 48), (True, 72)])
def test_a_tie_goes_to_the_lower_address(descends, reserved):
    # Two segments of 24 each have a half free. Taking the first's lets the second empty itself.
    halves = [("x", 24), "x", ("a", 12), ("b", 12), ("y", 24), "y", ("c", 12), ("d", 12)]
    steps = requests(*halves, "b", "d", ("e", 12), "c", ("f", 24))
    assert replay(steps, descends=descends) == reserved * MIB
    assert Replays(steps, parse_settings("", ""), 48 * MIB).unhurried == 72 * MIB


@pytest.mark.parametrize(
    ("text", "steps", "reserved"),
    [
        ("max_split_size_mb:64", [("a", 100), "a", ("b", 30)], 130),
        ("max_split_size_mb:64", [("a", 100), "a", ("b", 82), ("c", 12)], 112),
        ("max_split_size_mb:64", [("a", 100), "a", ("b", 80)], 180),
        ("max_split_size_mb:64,max_non_split_rounding_mb:32", [("a", 100), "a", ("b", 80)], 100),
        ("large_segment_size_mb:32", [("a", 2)], 32),
        ("roundup_power2_divisions:4", [("a", 65)], 80),
        ("garbage_collection_threshold:0.6, pinned_num_register_threads:8", [("a", 11)], 12),
        (EXPANDABLE, [("a", 30), "a", ("b", 50)], 60),
        (EXPANDABLE, [("a", 11), ("b", 11), ("c", 0.5)], 42),
        (EXPANDABLE, [("a", 30), ("b", 2), "a", ("c", 40)], 80),
        # The free 8 at the end is the closer fit, but the hole of 10 cannot grow and goes first.
        (EXPANDABLE, [("a", 10), ("b", 22), "a", ("c", 8), ("d", 28)], 60),
    ],
)
def test_settings(text, steps, reserved):
    assert replay(requests(*steps), text=text) == reserved * MIB


def test_under_pressure_an_oversize_span_goes_back_before_any_other():
    allocator = new_allocator("max_split_size_mb:64", capacity=140 * MIB)
    allocator.replay(requests(("a", 100), ("b", 12), "a", "b", ("c", 40)))
    assert allocator.reserved == (12 + 40) * MIB


def test_under_pressure_expandable_segments_give_back_the_pages_of_a_hole():
    steps = requests(("a", 70), ("b", 2), "a", ("c", 88))
    # Three of the first four pages are wholly free, and the 88 ends with the eighth.
    assert replay(steps, text=EXPANDABLE, capacity=100 * MIB) == 100 * MIB
    with pytest.raises(OutOfMemory):
        replay(steps, text=EXPANDABLE, capacity=99 * MIB)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("expandable_segment:True", "Did you mean 'expandable_segments'"),
        ("expandable_segments:true", "True or False"),
        ("expandable_segments=True", "takes pairs"),
        ("max_split_size_mb:8", "from 20 up"),
        ("roundup_power2_divisions:[256:1,512:2]", "one whole number"),
        ("roundup_power2_divisions:3", "power of 2"),
        ("backend:cudaMallocAsync", "only backend:native"),
        ("per_process_memory_fraction:0.5", "as the memory budget"),
    ],
)
def test_settings_that_are_wrong_or_not_modelled(text, message):
    with pytest.raises(ValueError, match=message):
        nbsize.frame(torch.nn.Linear(2, 2), device="cuda", allocator=text)


def test_the_settings_need_a_gpu():
    with pytest.raises(ValueError, match="a setting of CUDA"):
        nbsize.frame(torch.nn.Linear(2, 2), allocator=EXPANDABLE)


def allocating(*steps):
    """A model that makes and drops tensors of so many MiB, as ``requests`` lists them."""

    def run(model, x):
        alive = {}
        for name, nbytes in requests(*steps):
            alive[name] = x.new_empty(nbytes, dtype=torch.uint8) if nbytes else None
        return x

    return Net(run)


def test_a_sweep_compares_settings():
    model = allocating(("a", 100), "a", ("b", 2), ("c", 110))
    texts = ["", EXPANDABLE, "max_split_size_mb:64"]
    swept = nbsize.sweep(
        model, torch.rand(1), device="cuda", mode="eval", allocator=texts, cuda_context="1B"
    )
    # Each has 2 MiB for the input. The small tensor pins the 100, shares six pages, or takes 20.
    assert (swept["inference_required_bytes"] // MIB).tolist() == [212, 122, 132]
    assert swept["allocator"].tolist() == texts


def treacherous():
    """With the input's 2 MiB it runs in 222, where the 60 and the 80 must go back before the 100.

    In 242 they are kept, so the 2 pins the 60, and the last 100 has no room until there are 262.
    """
    return allocating(("a", 60), ("b", 80), "b", "a", ("c", 100), ("d", 2), ("e", 100))


def test_what_is_required_works_and_so_does_any_more():
    frame = nbsize.frame(treacherous(), torch.rand(1), device="cuda", mode="eval")
    assert frame.size_report.peak()["required_bytes"]["inference"] == (262 + 768) * MIB


def test_a_budget_above_one_that_works_does_not_fit_on_that_account():
    options = {"device": "cuda", "mode": "eval", "cuda_context": "1B"}
    x = torch.rand(1, 256)
    assert nbsize.max_batch_size(treacherous(), x, memory=250 * MIB + 1, **options) == 0
    assert nbsize.max_batch_size(treacherous(), x, memory=270 * MIB + 1, **options) > 0


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(
    st.sampled_from(["", EXPANDABLE, "max_split_size_mb:20"]),
    st.integers(60, 300),
    st.lists(st.tuples(st.integers(1, 50 * MIB), st.none() | st.integers(0, 99)), max_size=40),
)
def test_live_spans_never_overlap_or_exceed_what_is_reserved(text, capacity_mib, steps):
    allocator = new_allocator(text, capacity_mib * MIB)
    live = allocator.in_use
    for key, (size, victim) in enumerate(steps):
        with suppress(OutOfMemory):
            allocator.replay([(key, size)])
            assert live[key][1] - live[key][0] >= size
        if victim is not None and live:
            allocator.replay([(list(live)[victim % len(live)], None)])
        for pool in {pool for *_, pool in live.values()}:
            ends = sorted((start, end) for start, end, other in live.values() if other == pool)
            assert all(end <= start for (_, end), (start, _) in pairwise(ends))
        in_use = sum(end - start for start, end, _ in live.values())
        assert in_use <= allocator.reserved <= capacity_mib * MIB


@pytest.mark.parametrize("text", ["", EXPANDABLE, "max_split_size_mb:20"])
def test_going_on_from_a_saved_state_equals_a_replay_from_the_start(text):
    draw, steps = random.Random(0), []
    # Each batch of tensors is larger than the last, so the cache fills with what fits none of them.
    for batch in range(12):
        keys = [(batch, index) for index in range(40)]
        steps += [(key, (12 + 4 * batch) * MIB + draw.randrange(4 * MIB)) for key in keys]
        steps += [(key, None) for key in draw.sample(keys, 38)]

    def from_the_start(capacity):
        with suppress(OutOfMemory):
            return replay(steps, text=text, capacity=capacity)

    replayer = _Replayer(steps, None, new_allocator(text), 0)
    capacities = [replayer.unhurried * n // 100 for n in draw.sample(range(1, 100), 30)]
    expected = list(map(from_the_start, capacities))
    assert None in expected
    assert len(set(expected)) > 2
    assert list(map(replayer.reserved_within, capacities)) == expected


@pytest.mark.parametrize("text", ["", EXPANDABLE])
def test_the_pool_of_cuda_graphs_is_never_given_back(text):
    steps = requests(("in graph", 40), "in graph", ("outside", 60))
    assert new_allocator(text, 60 * MIB).replay(steps, {"in graph": 1}) == 60 * MIB
    with pytest.raises(OutOfMemory):
        new_allocator(text, 99 * MIB).replay(steps, {"in graph": GRAPH_POOL})
    pooled = new_allocator(text, 100 * MIB).replay(steps, {"in graph": GRAPH_POOL})
    assert pooled == 100 * MIB
