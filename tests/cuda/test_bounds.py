"""CUDA's kernels that take far more than their results: by hand from torch's source.

No GPU confirms these figures.
"""

import pytest
import torch
from torch import linalg, nn
from torch.nn import functional as F

import nbsize
from nbsize.options.declared import parse_options
from nbsize.run.session import Session
from tests.awkward_models import Net
from tests.cuda.generations import meta, scratch

MIB = 2**20


def could_add(word, model, *inputs, **options):
    sizing = Session(model, inputs).size(
        parse_options({"device": "H100", "mode": "eval"} | options)
    )
    return sum(nbytes for text, nbytes in sizing.assumptions.items() if word in text)


def running(run):
    return Net(lambda m, x: run(x))


@pytest.mark.parametrize("p", [0.5, 1, 2, 3, float("inf")])
def test_the_backward_of_distances_has_a_gradient_for_every_pair(p):
    x1, x2, distances = meta(2, 20, 16), meta(2, 10, 16), meta(2, 20, 10)
    assert scratch("_cdist_backward", distances, x1, x2, p, distances) == 2 * 20 * 10 * 16 * 4
    assert scratch("_pdist_backward", meta(190), x1[0], p, meta(190)) == 19 * 20 * 16 * 4


@pytest.mark.parametrize(("p", "has_buffer"), [(1, True), (2, False)])
def test_only_euclidean_distances_train_without_that_buffer(p, has_buffer):
    model = Net(lambda m, x: torch.cdist(y := m.fc(x), y, p), fc=nn.Linear(256, 256))
    frame = nbsize.frame(model, torch.rand(512, 256), device="A100", loss="sum")
    assert (frame["train_peak_bytes"].sum() > 512 * 512 * 256 * 4) == has_buffer


def test_unique_keeps_room_for_every_value():
    model = running(lambda x: x.unique(return_counts=True))
    frame = nbsize.frame(model, torch.zeros(1000), device="A100", mode="eval")
    # The input, its sorted copy, the values and the counts.
    assert frame["inference_peak_bytes"].sum() == 1000 * (4 + 4 + 4 + 8)


def test_a_median_sorts():
    # The values and their positions, the positions as given, and cub's copy of both.
    assert scratch("median", meta(100, 100)) == 100 * 100 * (4 + 8 + 8 + 4 + 8)


@pytest.mark.parametrize(("rows", "blocks"), [(64 * 1024, 0), (2**17, 4096), (2**20, 8192)])
def test_layer_norm_sums_many_rows_in_blocks(rows, blocks):
    x, statistics, weight = meta(rows, 128), meta(rows, 1), meta(128)
    args = x, x, [128], statistics, statistics, weight, weight, [True] * 3
    assert scratch("native_layer_norm_backward", *args) == 2 * blocks * 128 * 4


def test_efficient_attention_refuses_a_misaligned_operand():
    def notes(start):
        model = running(lambda x: F.scaled_dot_product_attention(*[x[..., start : start + 8]] * 3))
        frame = nbsize.frame(model, torch.rand(1, 2, 8, 16), device="A100", mode="eval")
        return " ".join(frame.size_report.notes())

    assert "16-byte boundary" in notes(1)
    assert "16-byte boundary" not in notes(4)


def test_cusolvers_workspace_is_in_the_margin():
    square = 1024 * 1024 * 4
    assert could_add("cuSOLVER", running(linalg.inv), meta(1024, 1024)) == 4 * MIB + 2 * square + 8
    assert could_add("cuSOLVER", running(linalg.svdvals), meta(1024, 1024)) >= 8 * square
    # Its count of values overflows 32 bits at about 32,000 small matrices.
    assert could_add("cuSOLVER", running(linalg.eigh), meta(32_000, 3, 3)) > 2**31 * 4


@pytest.mark.parametrize(("length", "copies"), [(1000, 2), (1009, 9)])
def test_cuffts_workspace_is_larger_for_a_prime_length(length, copies):
    signals = meta(64, length, dtype=torch.complex64)
    assert could_add("cuFFT", running(torch.fft.fft), signals) == copies * 64 * length * 8


def test_cudnns_small_workspaces_are_in_the_margin():
    images = torch.rand(8, 4, 64, 64).contiguous(memory_format=torch.channels_last)
    norm = running(lambda x: F.batch_norm(x, None, None, training=True))
    assert could_add("batch norm", norm, images) == 2 * 2048 * 4 * 4
    assert could_add("batch norm", norm, images.contiguous()) == 0

    attention = running(lambda x: F.scaled_dot_product_attention(x, x, x))
    is_cudnn = torch.__version__ >= "2.11"
    heads = torch.rand(2, 4, 64, 32).half()
    assert could_add("for attention", attention, heads) == is_cudnn * 4 * heads.numel()

    def ctc(blank):
        targets = torch.ones(2, 5, dtype=torch.int32)
        return running(lambda x: F.ctc_loss(x, targets, [50, 50], [5, 5], blank))

    assert could_add("CTC", ctc(blank=0), torch.rand(50, 2, 20)) == 2 * 100 * (20 + 11) * 4
    assert could_add("CTC", ctc(blank=19), torch.rand(50, 2, 20)) == 0
    assert could_add("gates", nn.LSTM(8, 16), torch.rand(100, 2, 8)) == 200 * 4 * 16 * 4
