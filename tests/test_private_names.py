"""What happens on a torch that lacks one of the private names that nbsize uses."""

import ast
import contextlib
import importlib
import inspect
import json
import linecache
import pkgutil
import re
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import nbsize
from nbsize.hardware.device import CPU
from nbsize.introspect import private_api
from nbsize.introspect.native import references  # noqa: F401  (declares the names of live())
from nbsize.introspect.ring import attention  # noqa: F401  (declares the names of cp)
from nbsize.tracer import capture
from tests import torchscript

ROOT = Path(__file__).parent.parent
FEATURES = {
    name: item for name, item in vars(private_api).items() if isinstance(item, private_api.Feature)
}
X = torch.ones(2, 4)
#: With AdamW: 20 weights, their gradients, two moments, and a count of steps for each tensor.
LINEAR_STATE_BYTES = 4 * 20 * 4 + 2 * 4


def linear(**options):
    return nbsize.frame(nn.Linear(4, 4), X, **options)


def state_bytes(frame):
    return frame[["weight_bytes", "grad_bytes", "optimizer_bytes"]].sum(skipna=False).sum()


def ring():
    def step(model, x):
        x = model(x)[None]
        return nn.functional.scaled_dot_product_attention(x, x, x).sum()

    nbsize.frame(nn.Linear(4, 4), torch.ones(1, 4, 4), step=step, parallel="cp=2")


def attention_on_a_gpu():
    def step(model, x):
        x = model(x)[None, None]
        return nn.functional.scaled_dot_product_attention(x, x, x).sum()

    linear(step=step, device="A100")


def sparse_buffer():
    model = nn.Linear(4, 4)
    model.register_buffer("graph", torch.eye(4).to_sparse())
    nbsize.frame(model, mode="weights")


BATCHES = iter(DataLoader([X[0]] * 8))


def from_a_loader():
    linear(step=lambda model, x: model(next(BATCHES)).sum())


SCALER = torch.amp.GradScaler("cpu")
with warnings.catch_warnings(action="ignore", category=FutureWarning):
    SCRIPTED = torchscript.script(nn.Linear(4, 4))


def with_a_scaler():
    linear(step=lambda model, x: SCALER.scale(model(x).sum()))


@torch.library.custom_op("private_names::copy", mutates_args=())
def custom_copy(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


def with_a_custom_op():
    linear(step=lambda model, x: model(custom_copy(x)).sum())


def capturable():
    linear(optimizer=lambda weights: torch.optim.Adam(weights, capturable=True), device="A100")


def split():
    from torch.distributed.tensor.parallel import ColwiseParallel

    linear(parallel="tp=2", tp_plan={"": ColwiseParallel()})


def compiled_module():
    nbsize.frame(torch.compile(nn.Linear(4, 4), backend="eager"), X)


def compiled_function():
    double = torch.compile(lambda x: x * 2, backend="eager")
    linear(step=lambda model, x: double(model(x)).sum())


#: A feature, a name that is taken from torch, a call that needs it, and options that do not.
CASES = [
    ("READING", "torch._C._disabled_torch_dispatch_impl", lambda: linear(mode="weights"), None),
    ("ISOLATION", "torch._C._dispatch_key_parse", linear, {"mode": "weights"}),
    ("TRACING", "torch._C._storage_Use_Count", linear, {"mode": "weights"}),
    ("GPU", "torch.utils._device._device_constructors", lambda: linear(device="T4"), {}),
    ("GPU_ATTENTION", "torch._C._get_sdp_priority_order", attention_on_a_gpu, {"device": "T4"}),
    (
        "CPU_CONVOLUTION",
        "torch._C._select_conv_backend",
        lambda: nbsize.frame(nn.Conv1d(2, 2, 1), X),
        {},
    ),
    ("SPARSE", "torch.Tensor._indices", sparse_buffer, {}),
    ("TORCHSCRIPT", "torch._C.ConcreteModuleType", lambda: nbsize.frame(SCRIPTED, X), {}),
    ("COMPILED", "torch._dynamo.OptimizedModule", compiled_module, {}),
    ("CUSTOM_OPS", "torch._library.custom_ops.OPDEFS", with_a_custom_op, {}),
    ("DATA_LOADERS", "torch.utils.data.dataloader._DatasetKind.create_fetcher", from_a_loader, {}),
    ("GRAD_SCALER", "torch.amp.GradScaler._device", with_a_scaler, {}),
    (
        "CAPTURABLE",
        "torch.optim.optimizer._get_capturable_supported_devices",
        capturable,
        {"device": "T4"},
    ),
    ("LIVE", "torch._C._is_cow_tensor", nbsize.live, {}),
    (
        "PROCESS_GROUPS",
        "torch.distributed.distributed_c10d._new_group_with_tag",
        lambda: linear(parallel="ddp=2"),
        {},
    ),
    (
        "DDP",
        "torch.nn.parallel.DistributedDataParallel._ddp_init_helper",
        lambda: linear(parallel="ddp=2"),
        {"parallel": "fsdp=1"},
    ),
    (
        "ZERO",
        "torch.distributed.optim.ZeroRedundancyOptimizer._partition_parameters",
        lambda: linear(parallel="zero1=2"),
        {"parallel": "ddp=2"},
    ),
    (
        "DTENSOR",
        "torch.distributed.tensor._redistribute._gen_transform_infos_non_cached",
        split,
        {"parallel": "ddp=2"},
    ),
    (
        "FSDP",
        "torch.distributed.fsdp._fully_shard._fsdp_common._cast_fp_tensor",
        lambda: linear(parallel="fsdp=2"),
        {"parallel": "ddp=2"},
    ),
    (
        "PIPELINES",
        "torch.distributed.pipelining.PipelineStage.backward_one_chunk",
        lambda: linear(parallel="pp=2"),
        {"parallel": "ddp=2"},
    ),
    (
        "RING_ATTENTION",
        private_api.RING_ATTENTION.names[0],
        ring,
        {"parallel": "fsdp=2"},
    ),
]


class Absent:
    """Hides a member of a class that is written in C, which cannot be deleted."""

    def __get__(self, instance, owner):
        raise AttributeError


@pytest.fixture
def remove(monkeypatch):
    """Takes a name from torch, and has nbsize look its names up again."""
    importlib.import_module("nbsize.run.session")

    def look_again():
        for feature in FEATURES.values():
            vars(feature).pop("missing", None)

    def remove(name):
        path, _, member = name.rpartition(".")
        owner = pkgutil.resolve_name(path)
        if member in vars(owner):
            monkeypatch.delattr(owner, member)
        elif hasattr(owner, member):
            monkeypatch.setattr(owner, member, Absent(), raising=False)
        else:
            # It is an attribute of instances, so it is renamed in the class's source.
            path = inspect.getfile(owner)
            lines = [line.replace(member, "renamed") for line in linecache.getlines(path)]
            monkeypatch.setitem(linecache.cache, path, (0, None, lines, path))
        look_again()

    yield remove
    look_again()


@pytest.mark.filterwarnings("ignore:FSDP2-wrapped module")
@pytest.mark.parametrize(("feature", "name", "use", "unaffected"), CASES, ids=[c[0] for c in CASES])
def test_a_missing_name_costs_only_its_feature(feature, name, use, unaffected, remove):
    before = None if unaffected is None else linear(**unaffected)
    remove(name)
    with pytest.raises(ImportError) as caught:
        use()
    assert str(caught.value).startswith(f"torch {torch.__version__} lacks {name}")
    assert f"needs {FEATURES[feature].purpose}." in str(caught.value)
    assert "torch 2.9 to 2.16" in str(caught.value)
    assert before is None or linear(**unaffected).equals(before)


def test_every_feature_has_a_case():
    # Without their names, compiled code is sized as eager code and every block is traced.
    optional = "COMPILING", "STACKS"
    assert [case[0] for case in CASES] == [name for name in FEATURES if name not in optional]


def test_without_a_name_of_the_compiler_compiled_code_is_sized_as_eager(remove):
    model = torch.compile(nn.Linear(4, 4))
    remove("torch._dynamo.pgo.CodeState")
    notes = " ".join(nbsize.frame(model, X, mode="eval").size_report.notes())
    assert f"as eager code, because torch {torch.__version__} lacks torch._dynamo.pgo" in notes


def test_this_torch_has_every_name():
    importlib.import_module("nbsize.run.session")
    assert [name for feature in FEATURES.values() for name in feature.missing] == []


@pytest.mark.slow
def test_a_compiled_function_is_not_traced_through_dynamo(remove):
    frames = importlib.import_module("torch._dynamo.eval_frame")
    function = frames._callback_from_stance
    remove("torch._dynamo.eval_frame._callback_from_stance")
    with pytest.MonkeyPatch.context() as patch:
        # As if it were renamed: torch's own code still finds it, but the module has no such name.
        patch.setitem(frames.__builtins__, "_callback_from_stance", function)
        with pytest.raises(ImportError, match="_callback_from_stance"):
            compiled_function()


def test_the_error_is_not_lost_when_the_model_catches_it(remove):
    def step(model, x):
        with contextlib.suppress(Exception):
            x = nn.functional.conv1d(x, torch.ones(2, 2, 1))
        return model(x).sum()

    remove("torch._C._select_conv_backend")
    with pytest.raises(ImportError, match="to size convolutions"):
        linear(step=step)


def test_a_missing_op_fails_only_when_it_is_called():
    op = private_api.private_op("_renamed_by_now.default")
    with pytest.raises(ImportError, match=r"lacks torch\.ops\.aten\._renamed_by_now"):
        op(X)


def test_a_capture_says_what_it_lacks_even_if_the_code_inside_carries_on(remove):
    remove("torch._C._select_conv_backend")
    with (
        pytest.raises(ImportError, match="to size convolutions"),
        capture(CPU),
        contextlib.suppress(Exception),
    ):
        nn.Conv1d(2, 2, 1)(torch.ones(2, 4))


#: Imports nbsize three times, each time on a torch that lacks more features' names.
STRIPPED = """
import importlib, json, re, sys, types, warnings
import torch
from safetensors.torch import save_file

save_file({"weight": torch.ones(2, 3)}, sys.argv[1])
model, x = torch.nn.Linear(4, 4), torch.ones(2, 4)
torch.optim.AdamW(model.parameters())
import nbsize.advice.advisor, nbsize.run.session
from nbsize.introspect import private_api

modules = [name for name in sys.modules if name.partition(".")[0] == "nbsize"]
SETTINGS = "_get_(deterministic|mkldnn|cudnn|.*sdp)"
needed_by_torch = "_engine_run_backward", "_foreach_supported_types", "_world"
needed_by_torch += "tree_flatten", "tree_unflatten", "_current_level"
needed_by_torch += "_global_optimizer_pre_hooks", "_global_optimizer_post_hooks"
needed_by_torch += "_are_functorch_transforms_active", "_len_torch_dispatch_stack"
# torch's public functions read its settings through these.
needed_by_torch += tuple(name for name in vars(torch._C) if re.match(SETTINGS, name))
places = {
    key: [
        (sys.modules[path], member)
        for path, _, member in (name.rpartition(".") for name in feature.names)
        if path in sys.modules and member not in needed_by_torch
    ]
    for key, feature in vars(private_api).items()
    if isinstance(feature, private_api.Feature)
}

def with_only(*kept):
    for name in [name for name in sys.modules if name.partition(".")[0] == "nbsize"]:
        del sys.modules[name]
    for key in places.keys() - set(kept):
        for module, member in places[key]:
            vars(module).pop(member, None)
    with warnings.catch_warnings(action="ignore"):
        for name in modules:
            importlib.import_module(name)
    return sys.modules["nbsize"]

def outcome(call):
    try:
        return int(call())
    except ImportError as error:
        return str(error)

state = ["weight_bytes", "grad_bytes", "optimizer_bytes"]
seen = {}
nbsize = with_only("READING", "ISOLATION", "TRACING", "COMPILED")
seen["cpu"] = outcome(lambda: nbsize.frame(model, x)[state].sum(skipna=False).sum())
seen["gpu"] = outcome(lambda: nbsize.frame(model, x, device="T4"))
nbsize = with_only("READING")
seen["weights"] = outcome(lambda: nbsize.frame(model, mode="weights")["params"].sum())
seen["trace"] = outcome(lambda: nbsize.frame(model, x))
nbsize = with_only()
seen["file"] = outcome(lambda: nbsize.frame(sys.argv[1])["params"].sum())
seen["read"] = outcome(lambda: nbsize.frame(model, mode="weights"))
print(json.dumps(seen))
"""


@pytest.mark.slow
def test_importing_on_a_torch_that_lacks_the_names(tmp_path):
    command = [sys.executable, "-c", STRIPPED, tmp_path / "model.safetensors"]
    seen = json.loads(subprocess.check_output(command, text=True, cwd=ROOT))
    assert (seen["cpu"], seen["weights"], seen["file"]) == (LINEAR_STATE_BYTES, 20, 6)
    assert FEATURES["GPU"].purpose in seen["gpu"]
    assert any(FEATURES[name].purpose in seen["trace"] for name in ("ISOLATION", "TRACING", "GPU"))
    assert FEATURES["READING"].purpose in seen["read"]


#: Only some releases or builds have these, so the code tests for each where it uses it.
OPTIONAL = set(
    """
    _verify_batch_size _cuda_init _ensureCUDADeviceGuardSet _cuda_clearCublasWorkspaces
    _create_internal _device_type _flatten_mapping _pg_registry _root_mesh _chunk_with_empty
    _fsdp_param_group _fsdp_param_groups _allgather_base _reduce_scatter_base _start_coalescing
    _end_coalescing _record_memory_history _dump_snapshot _set_allocator_settings
    _wrap_tensor_impl _saved_tensors_hooks_set_tracing _CheckpointFrame
    """.split()  # noqa: SIM905
)
NOT_TORCHS = {"_Function", "_keys", "_module", "_replace", "_supported"}


def private_words(tree):
    """The private attributes of anything but ``self``, and the strings and keywords like them."""
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(value=ast.Name(id="self")):
                continue
            case (
                ast.Attribute(attr=word)
                | ast.Constant(value=str(word))
                | ast.keyword(arg=str(word))
            ):
                if re.fullmatch(r"_[A-Za-z]\w*[^_]|_[A-Za-z]", word):
                    yield word


def test_every_private_name_in_introspect_is_declared():
    importlib.import_module("nbsize.run.session")
    declared = {
        word for item in FEATURES.values() for name in item.names for word in name.split(".")
    }
    used = {
        word
        for folder in ("introspect", "introspect/native")
        for path in (ROOT / "nbsize" / folder).glob("*.py")
        for word in private_words(ast.parse(path.read_text()))
    }
    assert used - declared - OPTIONAL - NOT_TORCHS == set()


def test_no_private_name_is_used_outside_introspect():
    importlib.import_module("nbsize.run.session")
    members = {name.rpartition(".")[2] for item in FEATURES.values() for name in item.names}
    # nbsize's own classes and other libraries' have attributes of these names too.
    members = {name for name in members | OPTIONAL if name.startswith("_")} - {"_device"}
    pattern = re.compile(
        rf"^[^#`\"\n]*?(\btorch(?!\.ops\.)(\.\w+)*\._[A-Za-z]|from torch[\w.]* import _"
        rf"|(?<!self)\.({'|'.join(members)})\b)",
        re.MULTILINE,
    )
    found = [
        f"{path.relative_to(ROOT)}: {match[0].strip()}"
        for path in (ROOT / "nbsize").rglob("*.py")
        if "introspect" not in path.relative_to(ROOT).parts
        for match in pattern.finditer(path.read_text())
    ]
    assert found == []
