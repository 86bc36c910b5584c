"""What the notes add to the rows: where one may change the result, and what was not tried."""

from collections.abc import Iterator, Mapping, Sequence

from nbsize.advice.outcomes import Outcome
from nbsize.advice.situation import Situation, absent
from nbsize.advice.table import is_less_work
from nbsize.advice.way import Plan, Way, changes_of, merged_options
from nbsize.advice.ways import has_large_softmax
from nbsize.records.parallelism import parse_parallelism
from nbsize.steps import chunked_loss

_MOST_FAILURES = 3


def side_effects(now: Situation, plan: Plan, outcome: Outcome, as_it_is: Outcome) -> Iterator[str]:
    kinds = {way.kind for way in plan}
    if is_less_work(plan, outcome, as_it_is):
        yield (
            "A smaller batch took fewer FLOPs per sample. The samples therefore affect one "
            "another, and splitting the batch changes the result. If dimension "
            f"{now.options.batch_dim} is really the sequence, as it is without batch_first=True, "
            "pass batch_dim."
        )
    if not now.trains:
        return
    loss = now.options.loss
    is_own_loss = callable(loss) and not chunked_loss.is_plain_cross_entropy(loss)
    if (is_own_loss or now.options.step is not None) and kinds & {"batch", "gpus"}:
        yield (
            "Splitting the batch gives the same gradients only if your loss treats each sample "
            "separately. A contrastive loss, for example, does not. The suggested code also "
            "assumes that the loss is a mean, so check that it averages over what yours does."
        )
    if "gpus" in kinds and _samples_in_all(now, plan) > _samples_in_all(now, {}):
        yield (
            "The batch does not divide evenly among the GPUs, so the total batch size grows. To "
            "keep it the same, use fewer accumulation steps, or give some ranks the same samples."
        )
    if "checkpointing" in kinds and now.normalizes_batches:
        yield "A checkpointed batch norm updates its running statistics twice in each step."


def _samples_in_all(now: Situation, plan: Plan) -> int:
    changed = merged_options(changes_of(plan))
    layout = now.options.parallel
    if "parallel" in changed:
        layout = parse_parallelism("parallel", changed["parallel"])
    replicas = layout.ranks // (layout.tp or 1) if layout else 1
    steps: int = changed.get("accumulation_steps", now.options.accumulation_steps)
    each: int = changed.get("batch_size", now.batch_size)
    return replicas * steps * each


def not_tried(
    now: Situation, ways: Sequence[Way], as_it_is: Outcome, failures: Mapping[str, str]
) -> Iterator[str]:
    if now.traced.steps_itself:
        yield (
            "Your step calls backward itself, so nbsize could not try gradient accumulation, "
            "autocast or another optimizer. To try one, add it to your step and size that."
        )
    if now.is_spread_already:
        yield (
            "The model is distributed already, so nbsize did not try more GPUs, CPU offload or "
            "LoRA. To try them, pass the unwrapped model and describe its layout with parallel=."
        )
    is_offered = now.options.loss_chunks or any(way.kind == "loss" for way in ways)
    if now.trains and not is_offered and has_large_softmax(as_it_is):
        yield (
            "The loss keeps a large softmax in memory. Computing it in chunks would save some, "
            'but nbsize can try that only with loss="cross_entropy" or an nn.CrossEntropyLoss '
            "with default settings."
        )
    if missing := absent("bitsandbytes", *(["peft"] if now.trains else [])):
        yield f"Some changes were not tried. To include them, install {' and '.join(missing)}."
    by_cause = {cause: options for options, cause in reversed(list(failures.items()))}
    for cause, options in list(by_cause.items())[:_MOST_FAILURES]:
        yield f"nbsize could not try the options {options}. {cause}"
