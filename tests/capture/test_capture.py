"""``tracer.capture`` around plain torch code, with no model, options or copy."""

import copy
import pickle
import random
from collections import Counter

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import nbsize
from nbsize import tracer
from nbsize.analysis.classify import classify
from nbsize.hardware.card_names import find_device
from nbsize.hardware.device import CPU
from nbsize.records.trace import Mark, OpRecord
from tests.plain_loop import allocator_peak

T4 = find_device("T4")
WIDTH, HIDDEN, BATCH = 64, 256, 32
WEIGHT_BYTES = 4 * (WIDTH * HIDDEN + HIDDEN + HIDDEN * WIDTH + WIDTH)

pytestmark = pytest.mark.usefixtures("without_onednn")


def mlp():
    return nn.Sequential(nn.Linear(WIDTH, HIDDEN), nn.GELU(), nn.Linear(HIDDEN, WIDTH))


def train(model, optimizer, steps=3, device="cpu"):
    for _ in range(steps):
        batch = torch.rand(BATCH, WIDTH).to(device)
        loss = nn.MSELoss()(model(batch), batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def recorded(program, hardware=CPU):
    with tracer.capture(hardware) as recording:
        program()
    return recording


def peak(recording):
    return classify(recording.trace).schedule.peak_bytes()


def by_category(recording):
    totals = Counter()
    for item in classify(recording.trace).at_peak:
        totals[item.category] += item.nbytes
    return totals


def count_of(moment, recording):
    return sum(type(item) is Mark and item.moment == moment for item in recording.trace.events)


def plain_training():
    model = mlp()
    train(model, torch.optim.AdamW(model.parameters()))


def one_step():
    model = mlp()
    train(model, torch.optim.Adam(model.parameters()), steps=1)


def accumulating():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    for step in range(6):
        model(torch.rand(4 * BATCH, WIDTH)).square().mean().backward()
        if step % 3 == 2:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()


def two_models():
    generator, critic = mlp(), nn.Linear(WIDTH, 1)
    optimizers = [torch.optim.Adam(model.parameters()) for model in (generator, critic)]
    for optimizer in optimizers * 2:
        critic(generator(torch.rand(BATCH, WIDTH))).mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def evaluation_is_the_peak():
    model = mlp()
    train(model, torch.optim.SGD(model.parameters()))
    average = copy.deepcopy(model)
    with torch.no_grad():
        torch.cat([average(torch.rand(512, WIDTH)) for _ in range(8)])


def setup_is_the_peak():
    data = torch.rand(8192, WIDTH).double().sort().values[:BATCH].float()
    mlp()(data)


def deleted_model():
    teacher = nn.Linear(WIDTH, 4096)
    with torch.no_grad():
        teacher(torch.rand(1, WIDTH))
    del teacher
    model = mlp()
    train(model, torch.optim.AdamW(model.parameters()))
    torch.rand(2**18)


def recomputing():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters())
    for _ in range(2):
        hidden = torch.rand(1024, WIDTH, requires_grad=True)
        for _ in range(3):
            hidden = checkpoint(model, hidden, use_reentrant=False, preserve_rng_state=False)
        hidden.sum().backward()
        optimizer.step()


def without_modules():
    weight = torch.rand(WIDTH, HIDDEN, requires_grad=True)
    optimizer = torch.optim.Adam([weight])
    for _ in range(3):
        (torch.rand(BATCH, WIDTH) @ weight).tanh().sum().backward()
        optimizer.step()
        optimizer.zero_grad()


def with_closures():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters())
    for _ in range(3):
        optimizer.step(lambda: model(torch.rand(BATCH, WIDTH)).sum().backward())


def function_transforms():
    model, batch = mlp(), torch.rand(BATCH, WIDTH)
    loss = torch.func.grad(lambda weights: torch.func.functional_call(model, weights, batch).sum())
    loss({name: weight.detach() for name, weight in model.named_parameters()})


def lazy_layers():
    model = nn.Sequential(nn.LazyLinear(HIDDEN), nn.LazyLinear(WIDTH))
    model(torch.rand(1, WIDTH))
    train(model, torch.optim.Adam(model.parameters()))


@pytest.mark.parametrize(
    "program",
    [
        *(plain_training, one_step, accumulating, two_models, evaluation_is_the_peak),
        *(setup_is_the_peak, deleted_model, recomputing, without_modules, lazy_layers),
        function_transforms,
    ],
)
def test_the_peak_is_that_of_the_real_allocator(program):
    assert peak(recorded(program)) == pytest.approx(allocator_peak(program), rel=0.002)


def test_nothing_is_allocated():
    with tracer.capture(CPU) as recording:
        nn.Linear(2**20, 2**20, bias=False)(torch.rand(1, 2**20))
    assert peak(recording) == 4 * (2**40 + 2 * 2**20)


def test_layers_are_found_at_their_first_call():
    def program():
        nn.Conv2d(3, 3, 3)
        plain_training()

    layers = [(layer.name, layer.type) for layer in recorded(program).layers]
    assert layers == [("(model)", "Sequential"), ("0", "Linear"), ("1", "GELU"), ("2", "Linear")]


def test_a_further_model_is_named_after_its_class():
    with tracer.capture(CPU) as recording:
        models = [nn.Linear(2, 2), mlp(), mlp()]
        models[0](torch.rand(2))
        models[2](models[1](torch.rand(WIDTH)))
    names = [layer.name for layer in recording.layers if layer.depth <= 1]
    assert names == ["(model)", "Sequential", "Sequential_2"]


def test_a_part_that_is_called_alone_is_named_within_its_model():
    with tracer.capture(CPU) as recording:
        model = nn.ModuleDict({"encoder": nn.Linear(4, 8), "decoder": nn.Linear(8, 4)})
        model["encoder"](torch.rand(4))
    assert [layer.name for layer in recording.layers] == ["(model)", "encoder", "decoder"]
    assert by_category(recording)["weight"] == 4 * (4 * 8 + 8 + 8 * 4 + 4)


def test_a_layer_that_is_added_later_is_found_too():
    with tracer.capture(CPU) as recording:
        model = nn.Sequential(nn.Linear(4, 4))
        model(torch.rand(4))
        model.append(nn.Linear(4, 2))
        model(torch.rand(4))
    assert [layer.name for layer in recording.layers] == ["(model)", "0", "1"]
    assert by_category(recording)["weight"] == 4 * (16 + 4 + 8 + 2)


def test_memory_is_classified_by_what_holds_it():
    totals = by_category(recorded(plain_training))
    assert totals["weight"] == totals["grad"] == WEIGHT_BYTES
    # Two moments, and a step counter for each of the four parameters.
    assert totals["optimizer"] == 2 * WEIGHT_BYTES + 4 * 4
    assert totals["input"] == 4 * BATCH * WIDTH


def test_each_op_has_its_phase_and_its_layer():
    ops = [item for item in recorded(one_step).trace.events if type(item) is OpRecord]
    where = {(op.short_name, op.phase, op.layer) for op in ops}
    assert {
        ("gelu", "forward", "1"),
        ("mse_loss", "loss", "(loss)"),
        ("gelu_backward", "backward", "1"),
        ("addcdiv_", "optimizer", "2"),
    } <= where


@pytest.mark.parametrize(
    ("program", "steps", "rounds", "optimizers"),
    [
        (plain_training, 3, 3, ["AdamW"]),
        (accumulating, 6, 2, ["SGD"]),
        (two_models, 4, 4, ["Adam"]),
        (with_closures, 3, 3, ["SGD"]),
        (evaluation_is_the_peak, 3 + 8, 4, ["SGD"]),
    ],
)
def test_steps_are_found_by_the_optimizers(program, steps, rounds, optimizers):
    recording = recorded(program)
    assert count_of("step", recording) == steps
    # What comes before the first step is one more round.
    assert recording.trace.rounds() == 1 + rounds
    assert recording.optimizers == optimizers


def test_code_without_modules_is_divided_into_steps_too():
    assert recorded(without_modules).trace.rounds() == 3


def test_recomputed_layers_are_listed():
    assert recorded(recomputing).recomputed == ["(model)"]


def test_the_recording_is_plain_data():
    recording = recorded(plain_training)
    saved = pickle.dumps(recording)
    assert b"torch." not in saved
    assert pickle.loads(saved) == recording


def test_code_for_cuda_takes_its_cuda_path():
    with tracer.capture(T4) as recording:
        device = "cuda" if torch.cuda.is_available() else "cpu"
        model = mlp().to(device)
        train(model, torch.optim.AdamW(model.parameters()), device=device)
        said = next(model.parameters()).device.type, torch.cuda.get_device_capability()
        on_host = torch.rand(2**20)
    assert said == ("cuda", (7, 5))
    assert "aten::_foreach_addcdiv_.ScalarList" in recording.trace.op_names()
    # Weights, gradients, two moments and the square roots that foreach takes of all of them.
    assert peak(recording) == pytest.approx(5 * WEIGHT_BYTES + 4 * BATCH * WIDTH, abs=16_400)
    assert on_host.nbytes in [item.nbytes for item in classify(recording.trace).at_host_peak]


def test_mixed_precision_is_on_for_a_gpu():
    with tracer.capture(T4) as recording:
        model = mlp().cuda()
        optimizer, scaler = torch.optim.SGD(model.parameters()), torch.amp.GradScaler()
        with torch.autocast("cuda"):
            output = model(torch.rand(BATCH, WIDTH, device="cuda"))
        scaler.scale(output.sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    assert output.dtype == torch.float16
    assert recording.optimizers == ["SGD"]


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("hardware", [CPU, T4], ids=["cpu", "T4"])
def test_a_model_from_before_the_block_counts_as_one_made_in_it(device, hardware):
    def program(model):
        train(model, torch.optim.AdamW(model.parameters()), device=hardware.device_type)

    with torch.device(device):
        earlier = mlp()
    expected = by_category(recorded(lambda: program(mlp()), hardware))
    assert by_category(recorded(lambda: program(earlier), hardware)) == expected
    assert expected["weight"] == WEIGHT_BYTES


@pytest.mark.parametrize("fails", [False, True])
def test_a_model_and_an_optimizer_from_before_the_block_are_unchanged(fails):
    model = nn.Sequential(mlp(), nn.BatchNorm1d(WIDTH))
    optimizer = torch.optim.Adam(model.parameters())
    train(model, optimizer, steps=1)
    untouched, its_optimizer = copy.deepcopy((model, optimizer))
    for each in (model, untouched):
        each[1].bias.grad = torch.ones(WIDTH)
    with pytest.raises(KeyboardInterrupt) if fails else torch.enable_grad(), tracer.capture(T4):
        optimizer.zero_grad()
        torch.optim.lr_scheduler.LinearLR(optimizer, start_factor=0.1)
        model.eval()[0][0] = nn.Linear(WIDTH, HIDDEN)
        train(model, optimizer, device="cuda")
        if fails:
            raise KeyboardInterrupt
    for pair in ((model, optimizer), (untouched, its_optimizer)):
        torch.manual_seed(1)
        train(*pair, steps=1)
    torch.testing.assert_close(model.state_dict(), untouched.state_dict(), rtol=0, atol=0)


def test_a_tensor_from_before_the_block_keeps_its_values():
    weight = nn.Parameter(torch.ones(4))
    with pytest.raises(nbsize.TraceError, match="real tensors"), tracer.capture(CPU):
        weight.data = weight.data.mul_(2) + 1
    assert weight.tolist() == [1] * 4


def test_casting_a_model_from_before_the_block_is_refused():
    model = nn.BatchNorm1d(4)
    with pytest.raises(nbsize.TraceError, match="Cast it before sizing"), tracer.capture(CPU):
        model.double()
    assert {type(item) for item in model.state_dict().values()} == {torch.Tensor}


def test_a_model_from_before_the_block_keeps_no_phantom_even_if_it_is_never_called():
    model = nn.Linear(4, 4)
    expected = model(torch.ones(4))
    with tracer.capture(CPU):
        nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))
        model.load_state_dict(nn.Linear(4, 4).state_dict(), assign=True)
    assert torch.equal(model(torch.ones(4)), expected)


def test_memory_from_before_the_block_counts_without_being_read(tmp_path):
    trained, frozen = nn.Linear(256, 256, bias=False), nn.Linear(256, 512, bias=False)
    trained.weight.grad = torch.ones(256, 256)
    torch.save(torch.ones(2**18), tmp_path / "loaded.pt")
    with tracer.capture(T4) as recording:
        _held = frozen.cuda(), torch.load(tmp_path / "loaded.pt")
        trained(torch.rand(256, device="cuda"))
    assert peak(recording) == 4 * (2 * 256 * 256 + 256 * 512 + 2**18 + 2 * 256)


def test_a_model_from_an_earlier_capture_is_refused():
    with tracer.capture(CPU):
        model = mlp()
    with pytest.raises(nbsize.TraceError, match="earlier capture"), tracer.capture(CPU):
        model(torch.rand(WIDTH))


def test_the_process_and_its_files_are_unchanged(tmp_path):
    (log := tmp_path / "log.txt").write_text("mine")
    random_states = torch.get_rng_state(), random.getstate()
    call, to = nn.Module.__call__, nn.Module.to
    with tracer.capture(CPU):
        torch.manual_seed(5), random.seed(5), random.random()
        torch.set_default_dtype(torch.float64), torch.set_grad_enabled(False)
        torch.set_default_device("meta")
        torch.backends.mkldnn.enabled = True
        log.write_text("overwritten")
        torch.save(mlp().state_dict(), tmp_path / "model.pt")
        read_back = log.read_text()
    assert read_back == "overwritten"
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("log.txt", "mine")]
    assert torch.equal(torch.get_rng_state(), random_states[0])
    assert random.getstate() == random_states[1]
    assert (torch.get_default_dtype(), torch.is_grad_enabled()) == (torch.float32, True)
    assert (nn.Module.__call__, nn.Module.to) == (call, to)
    assert (type(torch.rand(1)), torch.rand(1).device.type) == (torch.Tensor, "cpu")
    assert not torch.backends.mkldnn.enabled
    assert torch.get_default_device().type == "cpu"


def test_code_that_fails_raises_its_own_error_and_leaves_what_was_recorded():
    with pytest.raises(ZeroDivisionError), tracer.capture(CPU) as recording:  # noqa: PT012
        functional.relu(mlp()(torch.rand(BATCH, WIDTH)))
        raise ZeroDivisionError
    assert by_category(recording)["weight"] == WEIGHT_BYTES


def test_a_capture_serves_once():
    with (once := tracer.capture(CPU)):
        pass
    with pytest.raises(RuntimeError, match="one with block"), once:
        pass


@pytest.mark.parametrize(
    "inner", [lambda: recorded(one_step), lambda: nbsize.frame(mlp(), input_size=(2, WIDTH))]
)
def test_what_is_sized_inside_the_block_is_no_part_of_its_recording(inner):
    with tracer.capture(CPU) as recording:
        nn.Linear(4, 4)(torch.rand(4))
        inner()
    assert ([layer.type for layer in recording.layers], recording.optimizers) == (["Linear"], [])
