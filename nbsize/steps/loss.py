"""The loss of a training step: the ``loss`` and ``loss_chunks`` options, and the default loss."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from nbsize.introspect.autograd_graph import (
    compares_with_a_target,
    is_result_of_linear,
    leaves_behind,
)
from nbsize.introspect.tensors import dtype_name
from nbsize.libraries.quirks import results_in
from nbsize.libraries.transformers.pretrained import pretrained_parts
from nbsize.records.errors import CannotTrain, TraceError, one_line
from nbsize.records.schema import abridged, shape_text
from nbsize.steps.workload import Backend

_IGNORED = -100
CHUNKS_HAD_NO_EFFECT = (
    'loss_chunks had no effect. It applies only to loss="cross_entropy", an nn.CrossEntropyLoss '
    "with default settings, and the built-in loss of a Hugging Face causal language model."
)


class Loss:
    """Computes the loss. If it needs a target and has none, it generates one and keeps it."""

    def __init__(self, choice: Callable[..., Any] | str | None) -> None:
        self._choice = choice
        #: The generated targets, by the position of the output that each is compared with.
        self._targets: dict[int, Tensor] = {}

    def __call__(self, output: Any, target: Any, backend: Backend) -> Tensor:
        choice = self._choice
        if choice is None and target is not None:
            is_classes = isinstance(target, Tensor) and not target.is_floating_point()
            choice = "cross_entropy" if is_classes else "mse"
            backend.assume(f"The loss is assumed to be {choice}, because of the target's dtype.")
        if backend.options.loss_chunks and is_plain_cross_entropy(choice):
            choice = "cross_entropy"
        if choice is None:
            loss = own_loss(output)
            if loss is None:
                loss = self._default(output, backend)
        elif choice == "sum":
            loss = _total(item.sum().real for item in results_in(output) if item.requires_grad)
        elif isinstance(choice, str):
            loss = _given_loss(output, lambda: self._named(choice, output, target, backend))
        else:
            arguments = [output] if target is None else [output, target]
            loss = _given_loss(output, lambda: choice(*arguments))
        if loss is None or not loss.requires_grad:
            raise CannotTrain("Nothing in the loss depends on a parameter that requires grad.")
        return loss

    def _default(self, output: Any, backend: Backend) -> Tensor | None:
        """The sum of the output's scalars, plus a typical loss on each of its other tensors."""
        results = list({id(item): item for item in results_in(output)}.values())
        scalars = [item for item in results if item.requires_grad and _is_scalar(item)]
        others = [item for item in results if item.requires_grad and not _is_scalar(item)]
        if scalars and others:
            # The scalar may be the whole loss, or only a penalty, as in `(logits, z_loss)`. A
            # tensor gets a loss of its own unless the scalars already account for it.
            trained = leaves_behind(scalars)
            others = [
                item
                for item in others
                if not leaves_behind([item]) <= trained
                or (is_result_of_linear(item) and not compares_with_a_target(scalars, item))
            ]
        terms = [item.reshape(()).real if item.dim() else item.real for item in scalars]
        described = []
        for position, result in enumerate(others):
            # A linear layer with a single output is a regression, and not a classifier.
            is_scores = result.dim() <= 3 and is_result_of_linear(result) and result.size(-1) > 1
            name, result = "cross_entropy" if is_scores else "mse", _as_dense_floats(result)
            target = self._generated_target(position, name, result, backend)
            terms.append(_compare(name, result, target, backend))
            described.append(_describe(name, target))
        if described:
            added = "The model's own loss is added to" if scalars else "The loss is"
            backend.assume(f"{added} {abridged(described)}. Pass loss= to size your own.")
        return _total(terms)

    def _named(self, name: str, output: Any, target: Any, backend: Backend) -> Tensor:
        scores = _main_output(output)
        if scores is None:
            raise CannotTrain("Nothing in the output depends on a parameter that requires grad.")
        if target is None:
            target = self._generated_target(0, name, scores, backend)
            backend.assume(f"The loss is {_describe(name, target)}.")
        return _compare(name, scores, target, backend)

    def _generated_target(
        self, position: int, name: str, scores: Tensor, backend: Backend
    ) -> Tensor:
        shape: tuple[int, ...] = scores.shape
        dtype = torch.float32 if backend.options.autocast_dtype else scores.dtype
        if name == "cross_entropy":
            # An image's scores are (batch, classes, height, width). Others have the classes last.
            shape = shape[:-1] if len(shape) <= 3 else (shape[0], *shape[2:])
            dtype = torch.long
        if position not in self._targets or self._targets[position].shape != shape:
            self._targets.pop(position, None)
            self._targets[position] = scores.new_zeros(shape, dtype=dtype)
            backend.count_as_input(self._targets[position])
        return self._targets[position]


def own_loss(output: Any) -> Tensor | None:
    """The ``loss`` that a dict or an object carries, as a Hugging Face model's output does."""
    own = _field(output, "loss")
    if isinstance(own, Tensor) and own.requires_grad:
        return own if own.numel() == 1 else own.sum()
    return None


def _compare(name: str, scores: Tensor, target: Any, backend: Backend) -> Tensor:
    if name == "mse":
        return F.mse_loss(scores, target)
    if scores.dim() > 2 and target.numel() == scores.shape[:-1].numel():
        # A class for each token, with the classes last.
        scores, target = scores.flatten(0, -2), target.flatten()
    if (chunks := backend.options.loss_chunks) and not target.is_floating_point():
        backend.has_chunked_loss = True
        return cross_entropy_in_chunks(scores, target, chunks)
    return F.cross_entropy(scores, target)


def _describe(name: str, target: Tensor) -> str:
    return (
        f"{name} against a generated target, {dtype_name(target.dtype)} {shape_text(target.shape)}"
    )


def _total(terms: Iterable[Tensor]) -> Tensor | None:
    found = list(terms)
    return sum(found[1:], start=found[0]) if found else None


def _is_scalar(tensor: Tensor) -> bool:
    """Code that was written for ``DataParallel`` gives its loss a dimension."""
    return tensor.dim() <= 1 and tensor.numel() == 1


def _as_dense_floats(tensor: Tensor) -> Tensor:
    if tensor.is_nested or tensor.layout != torch.strided:
        tensor = (tensor.coalesce() if tensor.is_sparse else tensor).values()
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _field(output: Any, name: str) -> Any:
    return output.get(name) if isinstance(output, Mapping) else getattr(output, name, None)


def _main_output(output: Any) -> Tensor | None:
    logits = _field(output, "logits")
    found = [logits] if isinstance(logits, Tensor) else results_in(output)
    return next((tensor for tensor in found if tensor.requires_grad and tensor.dim()), None)


def _given_loss(output: Any, compute: Callable[[], Any]) -> Tensor:
    try:
        loss = compute()
    except TraceError:
        raise
    except Exception as error:
        shapes = [tuple(tensor.shape) for tensor in results_in(output)]
        raise ValueError(
            f"loss failed on an output with shapes {shapes}: {one_line(error)} "
            "(It is called as loss(output), or as loss(output, target) if you pass target=. Only a "
            "target passed with target= is resized to the batch size.)"
        ) from error
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        got = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise ValueError(f"loss must return a scalar tensor, got {got}.")
    return loss


def is_plain_cross_entropy(loss: object) -> bool:
    if type(loss) is not nn.CrossEntropyLoss:
        return loss is F.cross_entropy or loss == "cross_entropy"
    settings = loss.reduction, loss.ignore_index, loss.label_smoothing
    return loss.weight is None and settings == ("mean", _IGNORED, 0)


def language_models_in(model: nn.Module) -> list[Any]:
    """The parts of a model whose loss is transformers' standard next-token loss."""
    return [
        part
        for part in pretrained_parts(model)
        if part.can_generate()
        and getattr(getattr(part, "loss_function", None), "__name__", "") == "ForCausalLMLoss"
    ]


def cross_entropy_in_chunks(logits: Tensor, labels: Tensor, chunks: int) -> Tensor:
    """Cross-entropy a few rows at a time, with the classes in dimension 1.

    Plain cross-entropy keeps float32 log-probabilities as large as the logits, and backward adds
    two gradients of that size. Here those exist for only one chunk at a time.
    ``advice/snippets.py`` gives users the same code.
    """
    pairs = zip(logits.chunk(chunks), labels.chunk(chunks), strict=True)
    sums = [checkpoint(_summed, *pair, use_reentrant=False) for pair in pairs]
    return torch.stack(sums).sum() / (labels != _IGNORED).sum()


def next_token_loss(chunks: int, logits: Tensor, labels: Tensor) -> Tensor:
    following = F.pad(labels, (0, 1), value=_IGNORED)[..., 1:]
    return cross_entropy_in_chunks(logits.flatten(0, -2), following.flatten(), chunks)


def _summed(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits.float(), labels, reduction="sum")
