"""Ops whose kernels hold much more than their results, in a model, against the real allocator."""

import functools

import pytest
import torch
from torch import linalg, nn
from torch.nn import functional as F

import nbsize
from nbsize.options.declared import parse_options
from nbsize.run.session import Session
from nbsize.tracer.handlers import ALL_DISTINCT
from nbsize.tracer.kernels import rules_for
from nbsize.tracer.kernels.audited import is_covered
from nbsize.tracer.kernels.cpu import cpu_rules
from nbsize.tracer.kernels.fused_transformer import FULL_LENGTH
from tests.awkward_models import Net
from tests.kernels.cases import OPTIMIZERS
from tests.plain_loop import Loop, allocator_peak, real_inference_peak, real_train_peak

aten = torch.ops.aten
pytestmark = pytest.mark.filterwarnings("ignore:.*nested tensors")


def peaks(model, *inputs, **options):
    return nbsize.frame(model, *inputs, **options).size_report.peak()["peak_bytes"]


def inference_peak(model, *inputs, **options):
    return peaks(model, *inputs, mode="eval", **options)["inference"]


def scaled(run, width):
    """A weight comes first, so that the op has a backward."""
    model = Net(lambda m, x: run(x * m.scale).abs())
    model.scale = nn.Parameter(torch.ones(width))
    return model


def assert_agrees(run, x):
    model = scaled(run, x.shape[-1])
    predicted = peaks(model, x, loss="sum")
    assert predicted["inference"] == pytest.approx(real_inference_peak(model, x), rel=0.05)
    assert predicted["train"] == pytest.approx(real_train_peak(model, x), rel=0.05)


LINEAR_ALGEBRA = {
    **{name: getattr(linalg, name) for name in ("matrix_exp", "inv", "det", "cholesky", "pinv")},
    **{name: getattr(linalg, name) for name in ("svdvals", "eigvalsh", "eigvals")},
    "svd": lambda x: linalg.svd(x).U,
    "eigh": lambda x: linalg.eigh(x).eigenvectors,
    "qr": lambda x: linalg.qr(x).Q,
    "lu": lambda x: linalg.lu(x).U,
    "solve": lambda x: linalg.solve(x, x),
    "lstsq": lambda x: linalg.lstsq(x, x).solution,
}


@pytest.fixture
def threads():
    """Sets their number. LAPACK's workspaces depend on it."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def test_the_workspace_of_a_second_thread_is_in_the_margin(threads):
    threads(2)
    model, x = scaled(LINEAR_ALGEBRA["qr"], 200), torch.rand(200, 200)
    verdict = nbsize.frame(model, x, mode="eval").size_report.verdict("1GiB").loc["inference"]
    assert verdict["required_bytes"] + verdict["margin_bytes"] > 0.99 * real_inference_peak(
        model, x
    )


@pytest.mark.parametrize(
    ("name", "shape"),
    [(name, (200, 200)) for name in LINEAR_ALGEBRA]
    + [(name, (300, 12, 12)) for name in ("matrix_exp", "det", "eigh", "qr")],
)
def test_linear_algebra(name, shape, threads):
    threads(1)
    torch.manual_seed(0)
    factor = torch.rand(shape)
    assert_agrees(LINEAR_ALGEBRA[name], factor @ factor.mT / shape[-1] + torch.eye(shape[-1]))


SELECTIONS = {
    "quantile": lambda x: x.quantile(0.9, -1),
    "quantile down columns": lambda x: x.quantile(0.9, 0),
    "many quantiles": lambda x: x.quantile(torch.linspace(0, 1, 20), -1),
    "nanquantile": lambda x: x.nanquantile(0.3, 1, keepdim=True, interpolation="nearest"),
    "median": torch.median,
    "max_pool1d": lambda x: F.max_pool1d(x, 3, 2, 1),
    "masked_select": lambda x: x.masked_select(x > 0.5),
    "conjugate": lambda x: torch.fft.fft(x) * torch.fft.fft(x).conj(),
}


@pytest.mark.parametrize("name", SELECTIONS)
def test_ops_that_a_tracer_would_change(name):
    assert_agrees(SELECTIONS[name], torch.rand(64, 32, 128))


@pytest.mark.parametrize(
    "run",
    [
        lambda x: x.quantile(torch.tensor([0.2, 0.7]), 1, keepdim=True),
        lambda x: x.quantile(0.4, interpolation="midpoint"),
        lambda x: x.where(x > 0.3, torch.nan).nanquantile(0.6, -1, interpolation="higher"),
        lambda x: F.max_pool1d(x, 3, 2),
        lambda x: torch.fft.fft(x).conj().imag.resolve_neg(),
    ],
)
def test_their_values_can_still_be_read(run):
    x = torch.rand(2, 50, 30)
    expected = run(x)
    model = Net(lambda m, x: x.new_zeros(1 + 999 * torch.allclose(run(x), expected)))
    assert nbsize.frame(model, x, mode="eval")["output_bytes"].iloc[0] == 4 * 1000


@pytest.mark.parametrize(
    "run",
    [
        torch.unique,
        lambda x: x.round().unique(return_inverse=True, return_counts=True),
        lambda x: x.unique(dim=1),
        lambda x: x.mT.unique_consecutive(),
    ],
)
def test_unique(run):
    model, x = Net(lambda m, x: run(x)), torch.rand(256, 256)
    assert inference_peak(model, x) == pytest.approx(real_inference_peak(model, x), rel=0.02)


def test_an_op_that_answers_with_a_boolean():
    model = Net(lambda m, x: x + torch.equal(x, x))
    assert inference_peak(model, torch.rand(1000)) == 2 * 4000


def test_unique_of_too_many_values_takes_all_to_be_distinct():
    model, count = Net(lambda m, x: x.unique(return_counts=True)), 2**30
    frame = nbsize.frame(model, input_size=(count,), mode="eval")
    assert ALL_DISTINCT in frame.size_report.notes()
    # The input, its sorted copy with positions, the start of each run, the values and the counts.
    assert frame["inference_peak_bytes"].sum() == count * (4 + (4 + 8) + 8 + 4 + 8)


def test_the_largest_batch_with_an_exponential_really_fits():
    model, budget = Net(lambda m, x: linalg.matrix_exp(m.fc(x)), fc=nn.Linear(32, 32)), 8 * 2**20
    batch = nbsize.max_batch_size(model, torch.rand(4, 32, 32), memory=budget, mode="eval")
    assert 0.85 * budget < real_inference_peak(model, torch.rand(batch, 32, 32)) <= budget


def test_what_an_optimizer_runs_on_sparse_gradients():
    table, rules = torch.rand(4000, 16), cpu_rules()
    rows = torch.sparse_coo_tensor(torch.randperm(4000)[None], table, check_invariants=False)
    calls = {aten._coalesce.default: [rows], aten.sparse_mask.default: [table, rows.coalesce()]}
    for op, args in calls.items():
        predicted = 4000 * (8 + 16 * 4) + rules.scratch_bytes(op, op(*args), args, {})
        assert predicted == pytest.approx(allocator_peak(functools.partial(op, *args)), rel=0.02)


def test_the_kernels_of_torchvisions_detectors():
    ops = pytest.importorskip("torchvision.ops")
    boxes = torch.rand(4000, 4) + torch.tensor([0, 0, 1, 1])
    suppress = Net(lambda m, x: ops.nms(x, x[:, 0].contiguous(), 0.5))
    real = real_inference_peak(suppress, boxes)
    assert inference_peak(suppress, boxes) == pytest.approx(real, rel=0.1)
    regions = [boxes[:50].clone()]
    assert_agrees(lambda x: ops.roi_align(x.mT, regions, 7), torch.rand(1, 16, 64, 64))


def encoder(hidden):
    layer = nn.TransformerEncoderLayer(64, 4, hidden, batch_first=True)
    return Net(
        lambda m, x, mask: m.encoder(x, src_key_padding_mask=mask),
        encoder=nn.TransformerEncoder(layer, 2),
    )


def padding(*lengths):
    return torch.arange(128) >= torch.tensor(lengths)[:, None]


@pytest.mark.parametrize("hidden", [64, 2048])
@pytest.mark.parametrize(
    "mask",
    [padding(*[16] * 8), padding(*[128] * 8), padding(100, *[5] * 7), ~padding(*[16] * 8)],
    ids=["short", "full", "uneven", "padded on the left"],
)
def test_the_encoder_drops_padding_as_the_real_one_does(mask, hidden):
    model, x = encoder(hidden), torch.rand(8, 128, 64)
    real = Loop(model, [x, mask]).inference_peak().allocated
    assert inference_peak(model, x, mask) == pytest.approx(real, rel=0.03)


def test_an_encoders_unknown_mask_is_taken_to_pad_nothing():
    model, x, mask = encoder(64), torch.rand(8, 128, 64), padding(*[128] * 8)
    frame = nbsize.frame(model, x, mask.to("meta"), mode="eval")
    assert FULL_LENGTH in frame.size_report.notes()
    real = Loop(model, [x, mask]).inference_peak().allocated
    assert frame["inference_peak_bytes"].sum() == pytest.approx(real, rel=0.03)


def test_on_a_gpu_the_encoder_holds_only_the_real_tokens():
    model, x = encoder(2048), torch.rand(8, 128, 64)
    short, long = (inference_peak(model, x, padding(*[n] * 8), device="A100") for n in (64, 128))
    # In the second layer: its input, the residual, the hidden values and the projection of those.
    assert long - short == 8 * 64 * (3 * 64 + 2048) * 4


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_every_op_of_torchs_optimizers_is_audited(device):
    unaudited = set()
    for kind, settings in OPTIMIZERS:
        model, x = nn.Linear(8, 8, bias=False), torch.rand(2, 8)
        if kind is torch.optim.SparseAdam:
            model, x = nn.Embedding(8, 8, sparse=True), torch.arange(2)
        options = {"optimizer": kind(model.parameters(), **settings), "device": device}
        sizing = Session(model, (x,)).size(parse_options(options | {"mode": "train"}))
        names = {op.name for op in sizing.footprints["train"].ops}
        rules = rules_for(sizing.hardware, print)
        unaudited |= {name for name in names if not is_covered(name, rules)}
    assert len({kind for kind, _ in OPTIMIZERS}) >= 15
    assert unaudited == set()
