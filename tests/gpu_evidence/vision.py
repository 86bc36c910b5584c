"""torchvision's models, and a small CNN."""

from functools import partial

import torch
from torch import nn
from torch.nn import functional as F

from tests.gpu_evidence.cases import GB, GIB, Case, Source, floats, integers, predict

TORCHVISION = ("torchvision",)
RASBT = Source(
    "rasbt", "cuda", "github.com/rasbt/pytorch-memory-optim@f6eddcd logs.md", TORCHVISION
)
MEMSAVE = Source(
    "memsave",
    "cuda",
    "github.com/plutonium-239/memsave_torch@7854aac results/paper/poster.csv",
    TORCHVISION,
)
# Measured on an RTX 2080, which is of the T4's generation.
HEDEGAARD = Source(
    "hedegaard", "T4", "github.com/LukasHedegaard/pytorch-benchmark@9754938 README.md", TORCHVISION
)
TUTORIAL = Source(
    "torch-tutorial",
    "cuda",
    "github.com/pytorch/tutorials@72ce17d,00687d9 "
    "_sources/intermediate/custom_function_conv_bn_tutorial.rst.txt",
)
# It gives the growth of NVML's "used" during training, which is nearly what torch reserves.
XMEM = Source(
    "xmem",
    "RTX 3060 12GB",
    "github.com/Stone-ResearchLife/xMem@d61e076 plot/data/001-Anova/CNN/001",
    TORCHVISION,
    exact=False,
)


def build(name, **config):
    from torchvision.models import get_model

    with torch.device("meta"):
        return get_model(name, **config)


def vit(batch, precision, optimizer_name, accumulated, device):
    """All but the first script use Lightning Fabric, which hands the logits back in float32."""
    dtype = torch.bfloat16 if precision == "bf16-true" else torch.float32
    model = build("vit_l_16", num_classes=10).to(dtype)
    optimizer = getattr(torch.optim, optimizer_name)(model.parameters(), lr=1e-4)

    def loss_of(model, images, labels):
        with torch.autocast("cuda", torch.float16, enabled=precision == "16-mixed"):
            logits = model(images.to(dtype))
        return F.cross_entropy(logits.float(), labels)

    def step(model, images, labels):
        loss = loss_of(model, images, labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    def accumulate(model, images, labels):
        model.calls += 1
        (loss_of(model, images, labels) / 4).backward()
        if model.calls % 4 == 0:
            optimizer.step()
            optimizer.zero_grad()

    model.calls = 0
    inputs = floats(batch, 3, 224, 224), integers(batch)
    return predict(model, *inputs, step=accumulate if accumulated else step, device=device)


def forward_with_graph(name, training, batch, device):
    """Forward alone, with autograd recording. The training script holds the batch twice."""

    def step(model, images, labels):
        with torch.enable_grad():
            if training:
                F.cross_entropy(model.train()(images.clone()), labels)
            else:
                model(images)

    inputs = floats(batch, 3, 224, 224), integers(batch)
    return predict(build(name), *inputs, step=step, mode="eval", device=device)


def mnist(device):
    def stage(n_in, n_out):
        norm = nn.BatchNorm2d(n_out, affine=False, track_running_stats=False)
        return nn.Conv2d(n_in, n_out, 3, bias=False), norm, nn.ReLU(inplace=True)

    model = nn.Sequential(
        *stage(1, 32),
        *stage(32, 64),
        nn.MaxPool2d(2),
        nn.ReLU(inplace=True),
        nn.Flatten(),
        nn.Linear(9216, 128),
        nn.Dropout(0.5),
        nn.ReLU(inplace=True),
        nn.Linear(128, 10),
    )
    images = floats(2048, 1, 28, 28)
    return predict(model, images, optimizer="adadelta", loss="cross_entropy", device=device)


def xmem(name, classes, batch, device):
    model = build(name, num_classes=classes)
    return predict(model, floats(batch, 3, 86, 86), loss="cross_entropy", device=device)


CASES = [
    *(
        Case(
            RASBT,
            "ViT-L b{} {} {}".format(*setup) + " accumulated" * setup[3],
            partial(vit, *setup),
            {"reserved": reserved * GB},
        )
        for *setup, reserved in [
            (64, "32-true", "Adam", False, 26.79),
            (64, "16-mixed", "Adam", False, 18.21),
            (64, "bf16-true", "Adam", False, 13.82),
            (16, "bf16-true", "Adam", False, 5.69),
            (4, "bf16-true", "Adam", True, 3.91),
            (4, "bf16-true", "SGD", True, 2.02),
        ]
    ),
    *(
        Case(
            MEMSAVE,
            f"{name} b64 training forward",
            partial(forward_with_graph, name, True, 64),
            {"allocated": allocated * GIB},
        )
        for name, allocated in [
            ("resnet101", 7.826833),
            ("resnext101_64x4d", 15.153265),
            ("efficientnet_v2_l", 26.808165),
        ]
    ),
    Case(
        HEDEGAARD,
        "efficientnet_b0 b8 eval, with autograd on",
        partial(forward_with_graph, "efficientnet_b0", False, 8),
        {"allocated": 736250368},
    ),
    Case(TUTORIAL, "two convolutions b2048 Adadelta", mnist, {"allocated": 1.77 * GIB}),
    *(
        Case(XMEM, f"{setup[0]} b{setup[2]} AdamW", partial(xmem, *setup), {"reserved": used})
        for *setup, used in [
            ("convnext_tiny", 1000, 200, 3468689408),
            ("convnext_base", 1000, 200, 7436500992),
            ("mnasnet1_0", 10, 200, 2246049792),
            ("mobilenet_v3_large", 10, 600, 5484052480),
        ]
    ),
]

#: xMem ran each job again with the allocator capped at shares of the card. These are the shares at
#: which it ran out of memory, and those at which it ran. They test ``required_bytes``.
XMEM_CARD_BYTES = 12622168064
XMEM_CAPS = {
    "convnext_tiny b200 AdamW": ([0.20, 0.25], [0.29]),
    "convnext_base b200 AdamW": ([0.39, 0.46], [0.62]),
    "mnasnet1_0 b200 AdamW": ([], [0.14, 0.15, 0.21]),
    "mobilenet_v3_large b600 AdamW": ([0.36], [0.37, 0.42]),
}
