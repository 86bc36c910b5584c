"""Reading the pickle of ``torch.cuda.memory._dump_snapshot``."""

import gc
import pickle
import random
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pandas as pd
import pytest

import nbsize
from tests.allocations.snapshots import (
    BACKWARD,
    CALL,
    FORWARD,
    LOSS,
    MAIN,
    MOVING,
    STEP,
    TORCH,
    ZERO_GRAD,
    alloc,
    event,
    free,
    oom,
    segment,
    stack,
    write,
)
from tests.allocations.test_source_lines import rows
from tests.support import notes_of


@pytest.fixture
def path(tmp_path):
    return tmp_path / "snapshot.pickle"


def training(path, backward=BACKWARD, protocol=4):
    events = [
        alloc(1, 1000, MOVING),
        alloc(2, 600),
        alloc(3, 40, LOSS),
        alloc(4, 500, backward),
        alloc(5, 999, backward),
        free(4, 500, backward),
        free(2, 600, backward),
        alloc(2, 998, STEP),
        alloc(4, 300, STEP),
        free(4, 300, STEP),
        free(5, 999, ZERO_GRAD),
    ]
    kept = segment((1, 1000, MOVING), (3, 40, LOSS), (2, 998, STEP))
    return write(path, [kept], events, protocol=protocol)


def notes(frame):
    return notes_of(frame)["assumptions"]


@pytest.mark.parametrize("protocol", [0, 2, 4, 5])
def test_what_is_alive_at_the_peak(path, protocol):
    frame = nbsize.allocations(training(path, protocol=protocol))
    assert rows(frame, "bytes", "category", "phase", "op", "source") == [
        (1000, "weight", "start", None, "train.py:3"),
        (999, "grad", "backward", "mm", None),
        (998, "optimizer", "optimizer", None, "train.py:9"),
        (300, "temporary", "optimizer", None, "train.py:9"),
        (40, "activation", "loss", None, "train.py:20"),
    ]
    assert frame[["layer", "shape", "dtype"]].isna().all(axis=None)
    assert {"reason_layer", "reason_shape", "reason_source"} <= notes_of(frame).keys()


@pytest.mark.parametrize("backward", [BACKWARD, []], ids=["with C++", "Python only"])
def test_the_timeline(path, backward):
    frame = nbsize.timeline(str(training(path, backward)))
    assert rows(frame, "phase", "live_bytes", "activation_bytes", "temporary_bytes") == [
        ("start", 0, 0, 0),
        ("start", 1000, 0, 0),
        ("forward", 1600, 600, 0),
        ("loss", 1640, 640, 0),
        ("backward", 2140, 640, 500),
        ("backward", 3139, 640, 500),
        ("optimizer", 3037, 40, 0),
        ("optimizer", 3337, 40, 300),
        ("end", 2038, 40, 0),
    ]
    assert rows(frame, "op", "source")[2] == ("mul", "model.py:12")
    assert "unclassified_bytes" not in frame


def test_a_history_that_starts_mid_run(path):
    events = [alloc(1, 100), free(7, 5000, STEP), alloc(7, 30), free(1, 100)]
    write(path, [segment((7, 30, FORWARD), (8, 900, MOVING), (9, 70, []))], events)
    timeline, peak = nbsize.timeline(path), nbsize.allocations(path)
    assert list(timeline["live_bytes"]) == [5970, 6070, 1100, 1000]
    assert list(timeline["unclassified_bytes"]) == [5070, 5070, 70, 70]
    # The stack of a free says nothing of where the memory was made.
    assert rows(peak, "bytes", "category", "source") == [
        (5000, None, None),
        (900, "weight", "train.py:3"),
        (100, "activation", "model.py:12"),
        (70, None, None),
    ]
    assert "starts with 5.83 KiB allocated" in notes(peak)
    assert "reason_category" in notes_of(timeline)
    assert "Unclassified" in timeline.size_report.chart().to_json()


@pytest.mark.parametrize("traces", [(), ([],), ([[event("snapshot", 0, 0)]],)])
def test_no_history(path, traces):
    write(path, [segment((1, 10, []), (2, 700, FORWARD))], *traces)
    assert list(nbsize.allocations(path)["bytes"]) == [700, 10]
    timeline = nbsize.timeline(path)
    assert list(timeline["live_bytes"]) == [710, 710]
    assert "no history" in notes(timeline)


def test_memory_counts_until_its_free_has_completed(path):
    requested, completed = free(1, 100)
    write(path, [segment()], [alloc(1, 100), [requested], alloc(2, 5), [completed], free(2, 5)])
    assert nbsize.allocations(path)["bytes"].sum() == 105


def test_a_history_with_gaps_says_so(path):
    write(path, [segment((1, 7, FORWARD))], [alloc(1, 100), alloc(1, 7)])
    timeline = nbsize.timeline(path)
    assert list(timeline["live_bytes"]) == [0, 100, 7, 7]
    assert "gaps" in notes(timeline)


def test_several_devices(path):
    segments = [segment((1, 10, [])), segment((1, 900, FORWARD), device=2)]
    write(path, segments, [], [], [alloc(1, 900)])
    fullest = nbsize.allocations(path)
    assert list(fullest["bytes"]) == [900]
    assert "This is cuda:2. Pass device= for cuda:0 (peak 10 B)" in notes(fullest)
    for device in (0, "cuda:0"):
        assert list(nbsize.allocations(path, device=device)["bytes"]) == [10]
    with pytest.raises(ValueError, match=r"nothing on cuda:1\. It has cuda:0, cuda:2"):
        nbsize.timeline(path, device=1)
    with pytest.raises(ValueError, match="one of its GPUs"):
        nbsize.timeline(path, device="T4")


def test_running_out_of_memory(path):
    events = [
        alloc(1, 2048),
        oom(2**30, 4096, LOSS),
        free(1, 2048),
        [event("segment_free", 0, 2**20)],
    ]
    write(path, [segment((1, 9000, []), device=1), segment()], events)
    timeline = nbsize.timeline(path)
    assert rows(timeline, "op", "source", "live_bytes")[2] == (
        "out of memory",
        "train.py:20",
        2048,
    )
    assert (notes_of(timeline)["oom_step"], notes_of(timeline)["oom_bytes"]) == (2, 2**30)
    assert notes(nbsize.allocations(path)).startswith(
        "The run was out of memory at step 2, asking for 1.00 GiB at train.py:20. "
        "2.00 KiB was alive, of 2.00 MiB reserved, and the GPU had 4.00 KiB free."
    )


def test_a_failure_that_the_run_outlived_is_not_its_end(path):
    """cuDNN's convolutions catch the error, and try an algorithm with a smaller workspace."""
    caught = [oom(2**33, 2**30), alloc(1, 2048)]
    write(path, [segment((1, 2048, [])), segment((1, 9000, []), device=1)], caught)
    assert notes_of(nbsize.timeline(path))["snapshot_device"] == "cuda:1"
    assert "out of memory" not in notes(nbsize.timeline(path))
    outlived = nbsize.timeline(path, device="cuda:0")
    assert notes(outlived).startswith("A request for 8.00 GiB at model.py:12 failed at step 1.")
    assert "oom_step" not in notes_of(outlived)


def test_what_a_failed_backward_held_is_not_taken_for_gradients(path):
    write(path, [segment((2, 9, BACKWARD))], [alloc(2, 9, BACKWARD), oom(99, 0, BACKWARD)])
    assert rows(nbsize.allocations(path), "phase", "category") == [("backward", None)]


@pytest.mark.parametrize(("freed_under", "category"), [(ZERO_GRAD, "grad"), (BACKWARD, None)])
def test_gradients_of_an_optimizer_that_allocates_nothing(path, freed_under, category):
    """With ``context="alloc"`` a free repeats the stack of its allocation, and so tells nothing."""
    events = [alloc(1, 900, BACKWARD), free(1, 900, freed_under), alloc(2, 5), free(2, 5)]
    assert rows(nbsize.allocations(write(path, [segment()], events)), "category") == [(category,)]


WINDOWS = r"D:\env\Lib\site-packages\torch\nn\modules\module.py:5:_call_impl"
CLOSURE = "/env/site-packages/lightning/loops/automatic.py:1:closure"


@pytest.mark.parametrize(
    ("places", "expected"),
    [
        ([WINDOWS, r"C:\Python\Lib\runpy.py:1:run", r"D:\a.py:7:f"], ("forward", "a.py:7")),
        (["/home/me/torch/net.py:4:forward", CALL], ("forward", "net.py:4")),
        (["/src/pytorch/torch/nn/functional.py:1:cross_entropy", MAIN], ("loss", "train.py:9")),
        (["/usr/lib/python3.12/copy.py:1:deepcopy", MAIN], (None, "train.py:9")),
        (["/a.py:2:forward", CALL, f"{TORCH}/optim/sgd.py:1:step"], ("forward", "a.py:2")),
        (["/a.py:2:f", CLOSURE, f"{TORCH}/optim/sgd.py:1:step"], (None, "a.py:2")),
        (["/a.py:2:backward", f"{TORCH}/autograd/function.py:1:apply"], ("backward", "a.py:2")),
        ([CALL, f"{TORCH}/utils/checkpoint.py:1:recompute_fn"], ("backward", None)),
        (["<ipython-input-3-ab12>:6:forward", CALL], ("forward", "Cell In[3]:6")),
    ],
)
def test_what_a_stack_tells(path, places, expected):
    write(path, [], [alloc(1, 8, stack(*places))])
    assert rows(nbsize.allocations(path), "phase", "source") == [expected]


@pytest.mark.parametrize("seed", range(5))
def test_any_tail_of_a_random_run_follows_a_plain_count(path, seed):
    rng, live, groups, totals = random.Random(seed), {}, [], []
    for _ in range(300):
        address, frames = rng.randrange(20), rng.choice([FORWARD, BACKWARD, STEP, LOSS, []])
        if address in live:
            groups.append(free(address, live.pop(address), frames))
        else:
            live[address] = rng.randrange(1, 9999)
            groups.append(alloc(address, live[address], frames))
        totals.append(sum(live.values()))
    cut = rng.randrange(1, 200)
    write(path, [segment(*((key, size, []) for key, size in live.items()))], groups[cut:])
    made = [
        total for total, group in zip(totals[cut:], groups[cut:], strict=True) if len(group) == 1
    ]
    expected = [totals[cut - 1], *made, totals[-1]]
    assert list(nbsize.timeline(path)["live_bytes"]) == expected
    assert nbsize.allocations(path)["bytes"].sum() == max(expected)


@pytest.mark.slow
def test_it_needs_no_torch(path):
    script = (
        "import sys, nbsize; nbsize.allocations(sys.argv[1]); nbsize.timeline(sys.argv[1]); "
        "print('torch' in sys.modules)"
    )
    command = [sys.executable, "-c", script, training(path)]
    assert subprocess.check_output(command, text=True, cwd=Path(__file__).parents[2]) == "False\n"


def test_it_runs_no_code(path, tmp_path):
    class Toucher:
        def __reduce__(self):
            return open, (str(tmp_path / "touched"), "w")

    write(path, [segment((1, 10, [])) | {"extra": Toucher()}])
    assert list(nbsize.allocations(path)["bytes"]) == [10]
    assert not (tmp_path / "touched").exists()


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (b"", "it is empty"),
        (b"<html>", "truncated, damaged or no"),
        (pickle.dumps([1]), "not what torch.cuda.memory._dump_snapshot writes"),
        (pickle.dumps({"segments": [1]}), "damaged: its segments are not a list of dicts"),
        (pickle.dumps({"segments": [], "device_traces": [[]]}), "nothing had been allocated"),
        (pickle.dumps({"segments": [], "device_traces": [alloc(1, -1)]}), "no valid 'size'"),
        (pickle.dumps({"segments": [], "device_traces": [alloc(1, 1, [5])]}), "list of frames"),
    ],
)
def test_files_that_are_no_snapshots(path, contents, cause):
    path.write_bytes(contents)
    with pytest.raises(ValueError, match=f"Cannot read .*snapshot.pickle: .*{cause}"):
        nbsize.allocations(path)
    assert gc.isenabled()


def test_wrong_calls(path):
    with pytest.raises(FileNotFoundError, match="no snapshot at"):
        nbsize.timeline(path)
    with pytest.raises(TypeError, match="takes no example inputs or batch_size"):
        nbsize.allocations(training(path), 1, batch_size=2)
    with pytest.raises(ValueError, match=r"pass it to nbsize\.allocations"):
        nbsize.frame(path)


@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.slow
def test_a_damaged_file_is_read_or_refused_within_bounded_memory(path, protocol):
    rng, whole = random.Random(protocol), training(path, protocol=protocol).read_bytes()
    nbsize.timeline(path)
    refusals = []
    tracemalloc.start()
    try:
        for _ in range(400):
            data = bytearray(whole[: rng.choice([rng.randrange(1, len(whole)), *[None] * 9])])
            data[rng.randrange(len(data))] = rng.choice([rng.randrange(256), *b"rXB\x8e\x96"])
            path.write_bytes(data)
            try:
                assert isinstance(nbsize.timeline(path), pd.DataFrame)
            except ValueError as error:
                refusals.append(str(error))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 32 * 2**20
    assert len(refusals) > 200
    assert all(text.startswith(f"Cannot read {path}: ") for text in refusals)


def test_a_function_that_needs_a_model_says_where_a_snapshot_goes(tmp_path):
    path = tmp_path / "run.pickle"
    path.write_bytes(pickle.dumps({"segments": []}))
    with pytest.raises(TypeError, match=r"pass it to nbsize\.allocations"):
        nbsize.advise(path, device="T4")
