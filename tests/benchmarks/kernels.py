"""Each op's predicted memory against the CPU allocator's, in several layouts, dtypes and sizes.

python -m tests.benchmarks.kernels [--threads N] [--show N] [FAMILY_OR_CASE ...]

For each op that misses it shows the worst calls, with what they really allocated and freed.
"""

import argparse
from collections import defaultdict

import pandas as pd
import torch

from tests.kernels.audit import all_variants, audit, describe
from tests.kernels.cases import FAMILIES


def distinct_findings(cases):
    """By the text of the call, since variants share many."""
    found = {}
    for case in cases:
        found |= {describe(item.call): item for _, item in audit(case, all_variants())}
    return found


def show_misses(findings, most):
    by_op = defaultdict(list)
    for text, item in findings.items():
        by_op[item.call.name].append((text, item))
    for name, calls in by_op.items():
        misses = [(text, item) for text, item in calls if not item.agrees]
        misses.sort(key=lambda miss: -abs(miss[1].error) / miss[1].scale)
        if misses:
            print(f"{name}: {len(misses)} of {len(calls)} calls miss")
        for text, item in misses[:: -(-len(misses) // most) or 1]:
            large = [nbytes for nbytes in item.call.events if abs(nbytes) > 1024]
            print(f"  {text}\n    {item.predicted} for {item.real}: {large[:16]}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--show", type=int, default=3, help="calls to show for each op")
    parser.add_argument("names", nargs="*")
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    torch.manual_seed(0)
    rows, wanted = {}, set(arguments.names)
    for family, cases in FAMILIES.items():
        chosen = [case for name, case in cases.items() if not wanted or wanted & {family, name}]
        if findings := distinct_findings(chosen):
            if arguments.show:
                show_misses(findings, arguments.show)
            misses = [item for item in findings.values() if not item.agrees]
            rows[family] = len(findings), len(misses), sum(item.error < 0 for item in misses)
    table = pd.DataFrame(rows, index=["calls", "missed", "low"]).T
    table.loc["all"] = table.sum()
    processor = f"{torch.backends.cpu.get_cpu_capability()}, {arguments.threads} threads"
    print(f"torch {torch.__version__}, {processor}\n{table}")


if __name__ == "__main__":
    main()
