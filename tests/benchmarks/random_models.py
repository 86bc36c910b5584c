"""How often the predicted peak of a random small model is over 10% from a plain loop's.

python -m tests.benchmarks.random_models [--first SEED] [--count N] [--threads N]
"""

import argparse

import pandas as pd
import torch

from tests.kernels import blocks
from tests.kernels.drawing import outcomes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--count", type=int, default=300)
    parser.add_argument("--threads", type=int, default=1)
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    rows, kinds = [], set()
    for seed in range(arguments.first, arguments.first + arguments.count):
        for outcome in outcomes(seed):
            ratio = outcome.predicted / outcome.real
            kinds.update(outcome.kinds)
            rows.append((outcome.mode, outcome.precision, abs(ratio - 1), outcome.is_miss))
            if outcome.is_miss:
                setup = f"{outcome.mode}, {outcome.precision}: {', '.join(outcome.kinds)}"
                print(
                    f"{ratio:.2f}{' (noted)' * outcome.is_noted} seed {seed}, {setup}", flush=True
                )
    table = pd.DataFrame(rows, columns=["mode", "precision", "error", "missed"])
    processor = f"{torch.backends.cpu.get_cpu_capability()}, {arguments.threads} threads"
    print(f"torch {torch.__version__}, {processor}, {len(kinds)} of {len(blocks.KINDS)} kinds")
    for column in ("mode", "precision"):
        print(table.groupby(column)["missed"].agg(peaks="size", missed="sum"))
    errors = table["error"]
    print(f"Over 10% off: {table['missed'].sum()} of {len(table)} ({table['missed'].mean():.1%})")
    print(f"Over 2% off: {(~(errors <= 0.02)).mean():.1%}")
    print(f"Median error {errors.median():.2%}, worst {errors.max():.0%}")


if __name__ == "__main__":
    main()
