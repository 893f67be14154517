"""Compiles PyTorch's samples, and counts the outcomes. It fails if one is a fault.

Usage, in ``test/``: ``python -m torch_samples.sweep [--slice K/N] [NAME ...]``
"""

import argparse
import functools
import gc
import multiprocessing
import sys
import warnings
import zlib
from collections import Counter

import torch
from torch._export import utils

import torch_ethosu
from torch_samples.cases import INFOS, cases
from torch_samples.judge import FAULTS, Outcome, judge

TARGETS = ("ethos-u55-128", "ethos-u85-256")
SECONDS = 900


def _work(jobs, options, sender):
    """Sends the outcome of each job, which is a name and an index. The targets take turns."""
    chosen = functools.lru_cache(1)(lambda name: cases(name, options.samples))
    warnings.simplefilter("ignore")
    for name, index in jobs:
        try:
            makers = chosen(name)[index : index + 1]
        except Exception as error:
            sender.send(None if index else Outcome("fails in PyTorch", repr(error)[:200]))
            continue
        target = TARGETS[(len(name) + index) % 2]
        sender.send(judge(makers[0], target, options.bits) if makers else None)


def outcomes(jobs, options):
    """Yields each job's outcome from a child process, so that an abort or a hang is one too."""
    context, done = multiprocessing.get_context("fork"), 0
    while done < len(jobs):
        receiver, sender = context.Pipe(duplex=False)
        child = context.Process(target=_work, args=(jobs[done:], options, sender))
        child.start()
        sender.close()
        try:
            while done < len(jobs) and receiver.poll(SECONDS):
                yield receiver.recv()
                done += 1
            failure = "it hangs"
        except EOFError:
            child.join()
            failure = f"the process ended with status {child.exitcode}"
        finally:
            child.kill()
            child.join()
        if done < len(jobs):
            yield Outcome("crashed", failure)
            done += 1


def _warm_up():
    """Pays for imports and caches once, before any child is forked."""
    torch.set_num_threads(1)
    utils._materialize_cpp_cia_ops = functools.cache(utils._materialize_cpp_cia_ops)
    x = torch.ones(1, 2)
    torch_ethosu.compile(torch.nn.Linear(2, 2).eval(), x, calibration=x)(x)
    gc.freeze()
    gc.set_threshold(100_000, 20, 20)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="such as addmv or nn.GRU, or addmv[0] for one")
    parser.add_argument("--samples", type=int, default=3, help="of each operator and module")
    parser.add_argument(
        "--slice", default="1/1", help="K/N: one of N parts, by a hash of the names"
    )
    parser.add_argument("--bits", type=int, default=8, help="of the activations")
    options = parser.parse_args()
    number, count = map(int, options.slice.split("/"))
    jobs = []
    for entry in options.names or INFOS:
        name, _, index = entry.rstrip("]").partition("[")
        if name not in INFOS:
            parser.error(f"PyTorch has no samples named {name}")
        if zlib.crc32(name.encode()) % count == number - 1:
            jobs += [(name, i) for i in ([int(index)] if index else range(options.samples))]
    _warm_up()
    counts = Counter()
    for (name, index), outcome in zip(jobs, outcomes(jobs, options), strict=True):
        if outcome:
            counts[outcome.kind] += 1
            print(f"{name}[{index}]: {outcome.kind} {outcome.detail}".rstrip(), flush=True)
    print(f"{counts.total()} samples: {dict(counts.most_common())}")
    return not counts or any(counts[kind] for kind in FAULTS)


if __name__ == "__main__":
    sys.exit(int(main()))
