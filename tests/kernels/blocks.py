"""The kinds of block that random models are made of.

Each is ``make(width, draw)``: the channels or features of its input, and a ``random.Random``.
"""

import torch
from torch import nn
from torch.nn import functional as F


class Block(nn.Module):
    """``run(x, *parts)``, where the parts are layers and parameters."""

    def __init__(self, run, *parts):
        super().__init__()
        self.run = run
        self.count = len(parts)
        for index, part in enumerate(parts):
            setattr(
                self, f"part{index}", part if isinstance(part, nn.Module) else nn.Parameter(part)
            )

    def forward(self, x):
        return self.run(x, *(getattr(self, f"part{index}") for index in range(self.count)))


def plain(run):
    return lambda width, draw: Block(run)


def in_float32(run):
    """For kernels that have no half-precision version."""
    return plain(lambda x: run(x.float()).to(x.dtype))


def recurrent(kind, **options):
    def make(width, draw):
        layer = kind(width, draw.choice([32, 64, 100]), batch_first=True, **options)
        return Block(lambda x, layer: layer(x)[0], layer)

    return make


def positions(x, dim):
    return torch.arange(x.shape[dim])


def labels(x, dim):
    return torch.zeros_like(x.select(dim, 0), dtype=torch.long)


def _convolution(width, draw, **options):
    size = draw.choice([1, 3, 3, 5])
    return nn.Conv2d(width, draw.choice([4, 8, 24, 32]), size, padding=size // 2, **options)


def _along_time(layer):
    return Block(lambda x, layer: layer(x.mT).mT, layer)


def _warp(x, flow):
    return F.grid_sample(x.float(), flow(x).permute(0, 2, 3, 1).float(), align_corners=False)


def _rotate(x):
    grid = F.affine_grid(x[:, 0, :2, :3].float(), x.shape, align_corners=False)
    return F.grid_sample(x.float(), grid, align_corners=False)


def _attend(x, packed, **options):
    query, key, value = packed(x).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
    return F.scaled_dot_product_attention(query, key, value, **options).transpose(1, 2).flatten(2)


def _attend_by_hand(x, packed):
    query, key, value = packed(x).chunk(3, -1)
    future = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(1)
    return (query @ key.mT).masked_fill(future, -1e4).softmax(-1) @ value


def _rotary(x):
    angles = torch.outer(positions(x, 1), positions(x, 2) / 100)
    first, second = x.chunk(2, -1)
    return (x * angles.cos() + torch.cat([-second, first], -1) * angles.sin()).to(x.dtype)


def _cell_loop(x, cell):
    state, outputs = None, []
    for step in x[:, :12].unbind(1):
        state = cell(step, state)
        outputs.append(state[0] if isinstance(state, tuple) else state)
    return torch.stack(outputs, 1)


def _spectrogram(x):
    spectrum = torch.stft(x.flatten(1), 62, 31, window=torch.hann_window(62), return_complex=True)
    return spectrum.abs().mT[:, : x.shape[1]]


def _sorting(dim):
    return Block(lambda x: x.sort(dim).values)


def _distances(width, draw):
    power = draw.choice([1, 2])
    return Block(
        lambda x, codes: torch.cdist(x.float(), codes.float(), power).to(x.dtype),
        torch.rand(64, width),
    )


def _ctc(x):
    batch, steps, _ = x.shape
    targets = torch.ones(batch, steps // 4, dtype=torch.long)
    scores = x.float().log_softmax(-1).transpose(0, 1)
    return F.ctc_loss(scores, targets, [steps] * batch, [steps // 4] * batch)


ANYWHERE = {
    "relu": lambda width, draw: nn.ReLU(),
    "gelu": lambda width, draw: nn.GELU(draw.choice(["none", "tanh"])),
    "silu": lambda width, draw: nn.SiLU(),
    "mish": lambda width, draw: nn.Mish(),
    "hardswish": lambda width, draw: nn.Hardswish(),
    "elu": lambda width, draw: draw.choice([nn.ELU, nn.CELU, nn.SELU])(),
    "prelu": lambda width, draw: nn.PReLU(),
    "rrelu": lambda width, draw: nn.RReLU(),
    "softplus": lambda width, draw: nn.Softplus(),
    "logsigmoid": lambda width, draw: nn.LogSigmoid(),
    "dropout": lambda width, draw: draw.choice([nn.Dropout, nn.AlphaDropout])(0.1),
    "softmax": lambda width, draw: nn.Softmax(draw.choice([1, -1])),
    "log_softmax": lambda width, draw: nn.LogSoftmax(draw.choice([1, -1])),
    "logsumexp": plain(lambda x: x - x.logsumexp(-1, keepdim=True)),
    "standardize": plain(lambda x: (x - x.mean(1, keepdim=True)) / (x.std(1, keepdim=True) + 1)),
    "var_mean": plain(lambda x: x * sum(torch.var_mean(x, -1, keepdim=True))),
    "normalize": plain(lambda x: F.normalize(x, dim=1)),
    "amax": plain(lambda x: x - x.amax(-1, keepdim=True)),
    "max": plain(lambda x: x - x.max(1, keepdim=True).values),
    "median": plain(lambda x: x - x.median(-1, keepdim=True).values),
    "quantile": in_float32(lambda x: x - x.quantile(0.9, -1, keepdim=True)),
    "cumsum": plain(lambda x: x.cumsum(1)),
    "logcumsumexp": plain(lambda x: x.logcumsumexp(-1)),
    "cummax": plain(lambda x: x.cummax(-1).values),
    "sort": lambda width, draw: _sorting(draw.choice([1, -1])),
    "topk": plain(lambda x: torch.zeros_like(x).scatter(-1, *reversed(x.topk(2)))),
    "gather": plain(lambda x: x.gather(-1, x.argsort(-1))),
    "index": plain(lambda x: x[:, positions(x, 1).flip(0)]),
    "index_select": plain(lambda x: x.index_select(-1, positions(x, -1))),
    "index_add": plain(lambda x: torch.zeros_like(x).index_add(1, positions(x, 1) // 2, x)),
    "where": plain(lambda x: torch.where(x > 0, x, 0.1 * x)),
    "masking": plain(lambda x: x * (x > 0)),
    "clamp and power": plain(lambda x: x.clamp(0.1, 2).pow(1.5)),
    "roll": plain(lambda x: x.roll((1, 2), (1, 2))),
    "flip": plain(lambda x: x + x.flip(-1)),
    "concatenate": plain(lambda x: torch.cat([x, x.tanh()], 1)),
    "repeat": plain(lambda x: x.repeat_interleave(2, 1)),
    "tile": plain(lambda x: x.tile(2)),
    "fft": in_float32(lambda x: torch.fft.irfft(torch.fft.rfft(x) * 0.5, x.shape[-1])),
    "fft2": in_float32(lambda x: torch.fft.fft2(x).real),
}

ON_IMAGES = {
    "conv": _convolution,
    "strided conv": lambda width, draw: _convolution(width, draw, stride=2),
    "dilated conv": lambda width, draw: nn.Conv2d(width, 16, 3, padding=2, dilation=2),
    "reflecting conv": lambda width, draw: _convolution(width, draw, padding_mode="reflect"),
    "circular conv": lambda width, draw: _convolution(width, draw, padding_mode="circular"),
    "narrow conv": lambda width, draw: nn.Conv2d(width, draw.choice([1, 2, 3]), 3, padding=1),
    "depthwise conv": lambda width, draw: nn.Conv2d(
        width, width, draw.choice([3, 7]), draw.choice([1, 2]), 3, groups=width
    ),
    "grouped conv": lambda width, draw: nn.Conv2d(width, 2 * width, 3, padding=1, groups=2),
    "transposed conv": lambda width, draw: nn.ConvTranspose2d(width, draw.choice([3, 16]), 4, 2, 1),
    "conv3d": lambda width, draw: Block(
        lambda x, conv: conv(x[:, None]).flatten(1, 2), nn.Conv3d(1, 2, 3, padding=1)
    ),
    "batch norm": lambda width, draw: nn.BatchNorm2d(width),
    "group norm": lambda width, draw: nn.GroupNorm(draw.choice([1, 2]), width),
    "instance norm": lambda width, draw: nn.InstanceNorm2d(width, affine=True),
    "local response norm": lambda width, draw: nn.LocalResponseNorm(3),
    "channel layer norm": lambda width, draw: Block(
        lambda x, norm: norm(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2), nn.LayerNorm(width)
    ),
    "channels last": plain(lambda x: x.contiguous(memory_format=torch.channels_last)),
    "max pool": lambda width, draw: nn.MaxPool2d(3, draw.choice([1, 2]), 1),
    "average pool": lambda width, draw: nn.AvgPool2d(3, draw.choice([1, 2]), 1),
    "adaptive pool": lambda width, draw: draw.choice([nn.AdaptiveAvgPool2d, nn.AdaptiveMaxPool2d])(
        12
    ),
    "power pool": lambda width, draw: nn.LPPool2d(2, 2),
    "unpool": plain(lambda x: F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2)),
    "squeeze and excite": lambda width, draw: Block(
        lambda x, gate: x * gate(F.adaptive_avg_pool2d(x, 1)).sigmoid(), nn.Conv2d(width, width, 1)
    ),
    "nearest": lambda width, draw: nn.Upsample(scale_factor=2),
    "bilinear": lambda width, draw: nn.Upsample(scale_factor=2, mode="bilinear"),
    "bicubic": lambda width, draw: nn.Upsample(scale_factor=1.5, mode="bicubic"),
    "antialias": in_float32(lambda x: F.interpolate(x, 20, mode="bilinear", antialias=True)),
    "pixel shuffle": lambda width, draw: nn.PixelShuffle(2),
    "pixel unshuffle": lambda width, draw: nn.PixelUnshuffle(2),
    "channel shuffle": lambda width, draw: nn.ChannelShuffle(2),
    "replication pad": lambda width, draw: nn.ReplicationPad2d(2),
    "unfold and fold": plain(
        lambda x: F.fold(F.unfold(x, 3, padding=1), x.shape[2:], 3, padding=1)
    ),
    "warp": lambda width, draw: Block(_warp, nn.Conv2d(width, 2, 1)),
    "affine grid": plain(_rotate),
    "channel dropout": lambda width, draw: nn.Dropout2d(0.1),
    "gram matrix": plain(lambda x: torch.einsum("bchw,bdhw,bdij->bcij", x, x, x) / 1000),
}

ON_SEQUENCES = {
    "linear": lambda width, draw: nn.Linear(width, draw.choice([32, 96, 256])),
    "gated linear": lambda width, draw: nn.Sequential(nn.Linear(width, 2 * width), nn.GLU()),
    "bilinear form": lambda width, draw: Block(
        lambda x, form: form(x, x), nn.Bilinear(width, width, 8)
    ),
    "weight norm": lambda width, draw: nn.utils.parametrizations.weight_norm(nn.Linear(width, 64)),
    "spectral norm": lambda width, draw: nn.utils.parametrizations.spectral_norm(
        nn.Linear(width, 64)
    ),
    "layer norm": lambda width, draw: nn.LayerNorm(width),
    "rms norm": lambda width, draw: nn.RMSNorm(width),
    "batch norm in time": lambda width, draw: _along_time(nn.BatchNorm1d(width)),
    "conv1d": lambda width, draw: _along_time(nn.Conv1d(width, 48, 3, padding=1)),
    "depthwise conv1d": lambda width, draw: _along_time(
        nn.Conv1d(width, width, draw.choice([4, 15, 31]), padding=15, groups=width)
    ),
    "transposed conv1d": lambda width, draw: _along_time(nn.ConvTranspose1d(width, 32, 4, 2, 1)),
    "pool in time": lambda width, draw: _along_time(draw.choice([nn.MaxPool1d, nn.AvgPool1d])(2)),
    "stretch in time": lambda width, draw: _along_time(nn.Upsample(scale_factor=2, mode="linear")),
    "lstm": recurrent(nn.LSTM),
    "deep bidirectional lstm": recurrent(nn.LSTM, num_layers=2, bidirectional=True),
    "gru": recurrent(nn.GRU),
    "rnn": recurrent(nn.RNN),
    "cell loop": lambda width, draw: Block(
        _cell_loop, draw.choice([nn.LSTMCell, nn.GRUCell])(width, 64)
    ),
    "multi-head attention": lambda width, draw: Block(
        lambda x, attend: attend(x, x, x)[0], nn.MultiheadAttention(width, 2, batch_first=True)
    ),
    "encoder layer": lambda width, draw: nn.TransformerEncoderLayer(
        width, 2, 128, batch_first=True
    ),
    "fused attention": lambda width, draw: Block(
        lambda x, packed: _attend(x, packed, is_causal=True), nn.Linear(width, 192)
    ),
    "attention by hand": lambda width, draw: Block(_attend_by_hand, nn.Linear(width, 96)),
    "rotary": plain(_rotary),
    "distances": _distances,
    "cosine similarity": plain(lambda x: x * F.cosine_similarity(x, x.flip(1), -1)[..., None]),
    "codebook": lambda width, draw: Block(
        lambda x, codes: x + codes((x @ codes.weight.T).argmax(-1)), nn.Embedding(128, width)
    ),
    "sliding windows": plain(lambda x: x.unfold(1, 4, 1).mean(-1)),
    "spectrogram": in_float32(_spectrogram),
    "gumbel softmax": plain(lambda x: F.gumbel_softmax(x, hard=True)),
}

#: What ends a model. The rest end in the sum that the training loop takes.
LOSSES = {
    "cross entropy": plain(lambda x: F.cross_entropy(x, labels(x, 1))),
    "smoothed cross entropy": plain(
        lambda x: F.cross_entropy(x, labels(x, 1), label_smoothing=0.1)
    ),
    "squared error": plain(lambda x: F.mse_loss(x, torch.ones_like(x))),
    "absolute error": plain(lambda x: F.l1_loss(x, torch.ones_like(x))),
    "huber": plain(lambda x: F.huber_loss(x, torch.ones_like(x))),
    "logistic": plain(lambda x: F.binary_cross_entropy_with_logits(x, torch.ones_like(x))),
    "soft margin": plain(lambda x: F.soft_margin_loss(x, torch.ones_like(x))),
    "divergence": plain(
        lambda x: F.kl_div(x.log_softmax(-1), torch.ones_like(x), reduction="batchmean")
    ),
    "triplet": plain(lambda x: F.triplet_margin_loss(x, x.flip(0), x.flip(1))),
    "ctc": plain(_ctc),
    "mean": plain(torch.mean),
    "norm": plain(torch.linalg.vector_norm),
}

KINDS = ANYWHERE | ON_IMAGES | ON_SEQUENCES | LOSSES
