"""Whether tracing four blocks of a stack gives the full trace, over the breadth benchmark.

python -m tests.benchmarks.deep_stacks [--device cpu] [NAME_PART ...]

It compares the frames, their notes and every event of each trace. A model without a deep stack is
always traced in full, so it is passed over.
"""

import argparse
import time
import warnings
from collections import Counter

import transformers

from nbsize.models.recognition import source_of
from nbsize.readers.tree import layer_tree
from nbsize.tracer.stacks.finding import stacks_in
from tests.benchmarks import breadth
from tests.stacks.comparing import assert_same


def compared(model, device):
    if not stacks_in(layer_tree(source_of(model).module)):
        return "no deep stack", ""
    try:
        outcome = assert_same(model, device=device)
    except AssertionError as error:
        return "DIFFERENT", str(error)
    details = " | ".join([f"{outcome.shortened} shortened", *outcome.doubts, *outcome.errors])
    if outcome.doubts or outcome.errors:
        return "equal, with a trace made again", details
    return "equal, shortened" if outcome.shortened else "equal, traced in full", details


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"])
    parser.add_argument("names", nargs="*")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    counts = Counter()
    for library, name, build in breadth.builders():
        if arguments.names and not any(part in f"{library} {name}" for part in arguments.names):
            continue
        started = time.process_time()
        result, details = compared(breadth.built(build), arguments.device)
        counts[result] += 1
        print(f"{name:45} {time.process_time() - started:5.1f} s  {result}: {details}", flush=True)
    for result, count in counts.items():
        print(f"{count} {result}")


if __name__ == "__main__":
    main()
