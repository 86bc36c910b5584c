"""The code of each change is run, and must then take the memory that its options say."""

import os

import pytest
import torch
import torch.distributed as dist
from torch import nn

import nbsize
from nbsize.advice.change import adding, code_of, options_of
from nbsize.advice.job import Job
from nbsize.advice.multi_gpu import multi_gpu_changes
from nbsize.advice.single_device import single_device_changes
from nbsize.options.declared import parse_for_one_pass
from nbsize.run.session import Session
from tests.parallel.models import CNN, llama
from tests.parallel.real_job import fake_job
from tests.plain_loop import loop_peak
from tests.slow_cases import quick_first

pytestmark = pytest.mark.filterwarnings("ignore:FSDP2-wrapped module")


def decoder():
    torch.manual_seed(0)
    return llama(vocab_size=4000, hidden_size=96, intermediate_size=192)


def ids():
    return torch.arange(4 * 96).view(4, 96)


def advised(model, kinds, *inputs, level=1, **given):
    """The options and code of the changes of these kinds. `kind:n` picks the nth of a kind."""
    session = Session(model, inputs, given.pop("kwargs", None))
    job = Job(session.source, session.size(parse_for_one_pass(given)))
    offered = [*single_device_changes(job), *multi_gpu_changes(job)]
    changes = {}
    for kind, _, position in (item.partition(":") for item in kinds.split()):
        change = [change for change in offered if change.kind == kind][int(position or 0)]
        at = change.levels if kind == "gpus" else min(level, change.levels)
        changes = adding(changes, change, at)
    return options_of(changes), code_of(changes)


def run(code, model, **names):
    namespace = {"model": model, **names}
    exec(code, namespace)
    return namespace


def backward(namespace, tokens):
    """Returns the output, which an ordinary loop still has while the optimizer steps."""
    outputs = []

    def loss(part):
        outputs.clear()
        outputs.append(namespace["model"](input_ids=part, labels=part))
        return outputs[0].loss

    namespace.get("accumulate", lambda compute, part: compute(part).backward())(loss, tokens)
    return outputs


def real_peak(code, build=decoder):
    def prepare():
        namespace = run(code, build())
        model = namespace["model"].train()
        tokens = ids()[: namespace.get("batch_size"), : namespace.get("max_length")]
        optimizer = namespace.get("optimizer") or torch.optim.AdamW(model.parameters())

        def step():
            outputs = backward(namespace, tokens)
            optimizer.step()
            optimizer.zero_grad()
            del outputs

        return step

    return loop_peak(prepare, steps=2)


@pytest.fixture(scope="module")
def peak_without_advice():
    return real_peak("")


def predicted_peak(model, options):
    frame = nbsize.frame(model, ids(), mode="train", **options)
    return frame["train_peak_bytes"].sum(skipna=False)


@pytest.mark.usefixtures("without_native_bfloat16")
@quick_first(
    2,
    ("kinds", "level"),
    [
        ("optimizer batch", 1),
        ("loss", 1),
        ("checkpointing loss", 1),
        ("checkpointing loss", 2),
        ("precision:0", 1),
        ("precision:1", 1),
        ("lora", 1),
        ("checkpointing loss lora precision:1", 2),
        ("length", 8),
    ],
)
def test_the_code_takes_the_memory_that_the_options_say(kinds, level, peak_without_advice):
    if "lora" in kinds:
        pytest.importorskip("peft")
    options, code = advised(decoder(), kinds, ids(), level=level)
    real = real_peak(code)
    assert predicted_peak(decoder(), options) == pytest.approx(real, rel=0.03)
    assert real < peak_without_advice


@pytest.mark.parametrize("kinds", ["batch", "loss", "checkpointing"])
def test_a_change_without_effect_leaves_the_gradients_as_they_were(kinds):
    def gradients(code):
        namespace = run(code, decoder())
        backward(namespace, ids())
        return [item.grad for item in namespace["model"].parameters()]

    _, code = advised(decoder(), kinds, ids(), level=2)
    torch.testing.assert_close(gradients(code), gradients(""))


@pytest.mark.parametrize("is_default", [False, True])
def test_a_plain_cross_entropy_in_chunks(is_default):
    model, x, y = nn.Linear(8, 4096), torch.randn(256, 8), torch.arange(256)
    given = {} if is_default else {"loss": nn.CrossEntropyLoss(), "target": y}
    options, code = advised(model, "loss", x, **given)
    cross_entropy = run(code, model)["cross_entropy"]
    torch.testing.assert_close(cross_entropy(model(x), y), nn.CrossEntropyLoss()(model(x), y))

    def prepare():
        model = nn.Linear(8, 4096)
        optimizer = torch.optim.AdamW(model.parameters())

        def step():
            logits = model(x)
            cross_entropy(logits, y).backward()
            optimizer.step()
            optimizer.zero_grad()

        return step

    frame = nbsize.frame(model, x, **given, **options)
    assert frame["train_peak_bytes"].sum() == pytest.approx(loop_peak(prepare), rel=0.02)


def test_chunks_that_apply_to_no_loss_are_noted():
    frame = nbsize.frame(nn.Linear(2, 2), torch.ones(1, 2), loss="mse", loss_chunks=4)
    assert any("loss_chunks had no effect" in note for note in frame.size_report.notes())


@pytest.mark.parametrize(("optimizer", "setting"), [("adam", "fused"), ("rmsprop", "foreach")])
def test_the_kernel_of_an_optimizer_that_is_built_already(optimizer, setting):
    model = nn.Linear(4, 4)
    _, code = advised(model, "optimizer", torch.ones(1, 4), optimizer=optimizer)
    built = (torch.optim.Adam if optimizer == "adam" else torch.optim.RMSprop)(model.parameters())
    run(code, model, optimizer=built)
    model(torch.ones(1, 4)).sum().backward()
    built.step()
    assert built.param_groups[0][setting] is (setting == "fused")


def test_expandable_segments_join_the_other_settings(monkeypatch):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "")
    given = {"device": "T4", "allocator": "expandable_segments:False,roundup_power2_divisions:4"}
    options, code = advised(nn.Linear(4, 4), "allocator", **given)
    run(code, None)
    expected = "roundup_power2_divisions:4,expandable_segments:True"
    assert os.environ["PYTORCH_CUDA_ALLOC_CONF"] == options["allocator"] == expected


@pytest.mark.usefixtures("without_native_bfloat16")
@quick_first(1, "given", [{}, {"precision": "bf16-mixed"}], ids=str)
def test_sharding(given):
    options, code = advised(decoder(), "gpus", ids(), device="H100", **given)
    assert options == {"parallel": "fsdp=2", "batch_size": 2}
    with fake_job(2), pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch._C, "_get_accelerator", lambda: torch.device("cpu"))
        real = real_peak(code)
    assert predicted_peak(decoder(), given | options) == pytest.approx(real, rel=0.02)


def test_offloading_and_batch_norm_across_ranks():
    given = {"device": "H100", "parallel": "fsdp=2"}
    _, code = advised(CNN(8), "offload", torch.ones(4, 3, 8, 8), **given)
    with fake_job(2), pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch._C, "_get_accelerator", lambda: torch.device("cpu"))
        patch.setattr(torch.Tensor, "pin_memory", lambda self, *args, **kwargs: self)
        model = run(code, CNN(8))["model"]
    assert isinstance(model.blocks[0].norm, nn.SyncBatchNorm)
    assert model.blocks[0].conv.weight.to_local().shape == (4, 8, 3, 3)


@pytest.fixture
def saved(tmp_path):
    decoder().save_pretrained(tmp_path)
    return lambda: type(decoder()).from_pretrained(tmp_path)


def test_tensor_parallel(saved):
    options, code = advised(saved(), "gpus", ids(), device="H100", mode="eval")
    model = saved()
    with fake_job(2), pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch._C, "_get_accelerator", lambda: torch.device("cpu"))
        split = run(code, model)["model"]
        assert dist.get_world_size() == 2
    held = sum(getattr(item, "_local_tensor", item).nbytes for item in split.parameters())
    assert nbsize.frame(model, mode="weights", **options)["param_bytes"].sum() == held


@quick_first(
    1, ("kinds", "mode"), [("quantize", "train"), ("quantize:0", "eval"), ("quantize:1", "eval")]
)
def test_quantizing(saved, kinds, mode):
    pytest.importorskip("bitsandbytes")
    pytest.importorskip("peft")
    options, code = advised(saved(), kinds, ids(), mode=mode)
    built = run(code, saved())["model"]
    for layer in built.modules():
        assert mode == "eval" or layer.training
        # With AVX512-BF16, bitsandbytes would repack the weights for a kernel of its own.
        layer.support_avx512bf16_for_cpu = False
    built(input_ids=ids())
    expected = sum(item.nbytes for item in built.parameters())
    assert nbsize.frame(saved(), mode="weights", **options)["param_bytes"].sum() == expected


def test_fewer_tokens():
    options, code = advised(decoder(), "tokens", ids(), level=8, generate=64)
    assert run(code, None)["max_new_tokens"] == options["generate"]["max_new_tokens"] == 32


def test_a_layers_name_stays_text():
    names = ["a'); raise SystemExit #", "[b]*", "c"]
    model = nn.Sequential()
    for name in names:
        model.add_module(name, nn.Sequential(nn.Linear(4, 4), nn.Tanh()))
    options, code = advised(model, "checkpointing", torch.ones(1, 4), level=2)
    plain, recomputing = (nbsize.frame(model, torch.ones(1, 4), **item) for item in ({}, options))
    assert recomputing["train_flops"].sum() == plain["train_flops"].sum() + 2 * (2 * 4 * 4)
    run(code, model)
    assert ["forward" in vars(block) for block in model] == [True, True, False]


class Awkward(nn.Sequential):
    """It has its blocks' class, a scalar parameter, and a layer that two blocks share."""

    def __init__(self):
        super().__init__(*(nn.Sequential(nn.Linear(64, 64), nn.Tanh()) for _ in range(4)))
        self[1][0] = self[0][0]
        self.scale = nn.Parameter(torch.ones(()))


@pytest.mark.parametrize("build", [Awkward, lambda: nn.Sequential(*Awkward())])
def test_sharding_takes_the_units_that_were_traced(build):
    from torch.distributed.fsdp import FSDPModule

    _, code = advised(build(), "gpus", torch.ones(4, 64), device="H100")
    with fake_job(2), pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch._C, "_get_accelerator", lambda: torch.device("cpu"))
        model = run(code, build())["model"]
        model(torch.ones(2, 64)).sum().backward()
    assert [isinstance(block, FSDPModule) for block in model] == [False, False, True, True]


@pytest.mark.slow
def test_more_than_eight_gpus_are_started_on_several_machines():
    _, code = advised(decoder(), "gpus", ids(), device="H100", parallel="fsdp=6")
    assert "torchrun --nnodes 2 --nproc-per-node 6 --rdzv-backend c10d " in code


@pytest.mark.slow
def test_a_wider_tensor_parallel_group():
    options, code = advised(decoder(), "gpus", ids(), device="H100", parallel="fsdp=2,tp=2")
    assert (options, run(code, None)["tp_size"]) == ({"parallel": "fsdp=2,tp=4"}, 4)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_accumulating_over_padded_labels_gives_the_same_gradients(reduction):
    model, x, y = nn.Linear(8, 5), torch.randn(8, 8), torch.tensor([0, 1, 2, 3, 4] + [-100] * 3)
    loss = nn.CrossEntropyLoss(reduction=reduction)
    _, code = advised(model, "batch", x, level=2, loss=loss, target=y)
    run(code, model)["accumulate"](lambda x, y: loss(model(x), y), x, y)
    expected = torch.autograd.grad(loss(model(x), y), model.weight)[0]
    torch.testing.assert_close(model.weight.grad, expected)


@pytest.mark.parametrize("labelled", [0, 3])
def test_a_rank_reduces_the_gradients_of_a_part_without_labels_too(labelled):
    model, x, y = nn.Linear(8, 5), torch.randn(8, 8), torch.full((8,), -100)
    y[:labelled] = 1
    _, code = advised(model, "batch", x, level=2, loss=nn.CrossEntropyLoss(), target=y)
    reductions = []

    def reduce(state, bucket):
        reductions.append(bucket.index())
        (result := torch.futures.Future()).set_result(bucket.buffer())
        return result

    def loss(logits, y):
        """Without labels, even its gradient is NaN."""
        return (-logits.log_softmax(1)[:, 1] * (y != -100)).sum() / (y != -100).sum()

    expected = torch.autograd.grad(loss(model(x), y), model.weight)[0].nan_to_num()
    with fake_job(2):
        replica = nn.parallel.DistributedDataParallel(model, init_sync=False)
        replica.register_comm_hook(None, reduce)
        run(code, replica)["accumulate"](lambda x, y: loss(replica(x), y), x, y)
    # The other rank may have labels in all four parts, and would wait for each.
    assert len(reductions) == 4
    torch.testing.assert_close(model.weight.grad, expected)


def test_accumulating_over_padded_texts_gives_the_same_gradients():
    model, labels = decoder(), ids()
    labels[0, 3:] = labels[1, 50:] = -100

    def loss(tokens, labels):
        return model(input_ids=tokens, labels=labels).loss

    run(advised(model, "batch", ids())[1], model)["accumulate"](loss, ids(), labels)
    expected = torch.autograd.grad(loss(ids(), labels), model.lm_head.weight)[0]
    torch.testing.assert_close(model.lm_head.weight.grad, expected)


def test_a_padded_batch_that_is_split_into_single_texts_must_lose_its_padding():
    assert "strip the padding" in advised(decoder(), "batch", input_size=(4, 96))[1]
    assert "padding" not in advised(decoder(), "batch", input_size=(4, 96), level=2)[1]
