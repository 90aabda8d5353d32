"""Convert PyTorch's own operator samples (`op_db`) to float32 files, and compare with PyTorch.

    python -m tools.run_op_db [--samples 3] [--verbose] [OP ...]

It needs the extra `torch`, and `expecttest`, which PyTorch's test code imports. Every tensor of a
sample is an input. If that is refused, all but the first become constants, as weights are. The exit
status is 1 if any result is wrong, or if anything but a ConversionError is raised.
"""

import argparse
import multiprocessing
import re
import sys
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from npubridge import ConversionError, convert_subgraph

Outcome = tuple[str, str]  # a verdict, and its details
FAULTS = ("wrong", "crashed")
_TOLERANCE = 1e-3


class Sample(torch.nn.Module):  # type: ignore[misc]
    """One call of an op, with its first `count` tensors as inputs."""

    def __init__(self, op: Any, sample: Any, count: int | None) -> None:
        super().__init__()
        items, layout = tree_flatten((sample.input, list(sample.args), dict(sample.kwargs)))
        places = [n for n, x in enumerate(items) if torch.is_tensor(x) and x.numel()]
        self.feed = {f"x{n}": _real(items[n]) for n in places[:count]}

        def forward(**feed: Any) -> list[Any]:
            given = [feed.get(f"x{n}", x) for n, x in enumerate(items)]
            for n in places[:count]:
                given[n] = torch.view_as_complex(given[n]) if items[n].is_complex() else given[n]
            first, args, kwargs = tree_unflatten(given, layout)
            result = op(first, *args, **kwargs)
            parts = tree_leaves(tuple(result) if isinstance(result, tuple) else result)
            return [x for x in parts if torch.is_tensor(x) and x.numel()]

        self.forward = forward


def _real(x: Any) -> Any:
    x = x.detach().resolve_conj()
    x = torch.view_as_real(x) if x.is_complex() else x
    return (x.float() if x.dtype == torch.bfloat16 else x).contiguous()


def _is_dense(sample: Any) -> bool:
    items = tree_leaves((sample.input, list(sample.args), dict(sample.kwargs)))
    return all(x.layout == torch.strided for x in items if torch.is_tensor(x))


def _samples(info: Any, count: int) -> list[Any]:
    """Spread over those that have something to compute."""
    usable = []
    for sample in info.sample_inputs("cpu", torch.float32):
        if _is_dense(sample) and (model := Sample(info.op, sample, None)).feed:
            usable += [sample] if _expected(model) else []
    chosen = np.unique(np.linspace(0, len(usable) - 1, min(count, len(usable))).round())
    return [usable[int(index)] for index in chosen]


def _expected(model: Sample) -> list[Any]:
    with torch.no_grad():
        return list(model(**{name: x.clone() for name, x in model.feed.items()}))


def _attempt(model: Sample) -> Outcome:
    feed = {name: x.numpy() for name, x in model.feed.items()}
    feed = {k: x.astype(np.float32) if x.dtype.kind == "f" else x for k, x in feed.items()}
    try:
        result = convert_subgraph(
            model,
            "xnnpack",
            precision="float32",
            effort="fast",
            calibration=[feed],
            shapes={name: x.shape for name, x in feed.items()},
        )
    except ConversionError as error:
        return "refused", str(error)
    names = [port.name for port in result.report.inputs]
    if not set(names) <= set(feed):
        return "random", ""
    got = result.run({name: feed[name] for name in names}).values()
    for index, (ours, theirs) in enumerate(zip(got, _expected(model), strict=False)):
        wanted = _real(theirs.to_dense()).numpy()
        # Half floats are computed as float32.
        ours = (
            torch.tensor(ours).bfloat16().float().numpy()
            if theirs.dtype == torch.bfloat16
            else ours
        )
        size = np.abs(wanted[np.isfinite(wanted)] * 1.0).max(initial=0)
        slack = _TOLERANCE / 10 * min(1.0, max(size, 0.1)) if wanted.dtype.kind == "f" else 0
        if ours.shape != wanted.shape:
            return "wrong", f"output {index} has the shape {ours.shape}, not {wanted.shape}"
        close = np.isclose(ours, wanted, _TOLERANCE if slack else 0, slack, equal_nan=True)
        if not close.all():
            return "wrong", f"output {index} has {ours[~close][:3]}, not {wanted[~close][:3]}"
    return "right", ""


def _outcomes(info: Any, count: int) -> Iterator[Outcome]:
    torch.manual_seed(0)
    for sample in _samples(info, count):
        try:
            verdict, details = _attempt(whole := Sample(info.op, sample, None))
            if verdict == "refused" and len(whole.feed) > 1:
                verdict, details = _attempt(Sample(info.op, sample, 1))
                verdict = "right with constants" if verdict == "right" else verdict
        except Exception as error:  # Whatever it is, it is what this tool looks for.
            verdict, details = "crashed", repr(error)
        yield verdict, f"{details}\n    for {sample.summary()}"


def _work(infos: Sequence[Any], count: int, pipe: Connection) -> None:
    for info in infos:
        pipe.send(list(_outcomes(info, count)))


def run(infos: Sequence[Any], count: int) -> Iterator[list[Outcome]]:
    """In another process, since a runtime that aborts takes its process along."""
    done = 0
    while done < len(infos):
        ours, theirs = multiprocessing.Pipe()
        worker = multiprocessing.get_context("fork").Process(
            target=_work, args=(infos[done:], count, theirs)
        )
        worker.start()
        theirs.close()
        try:
            while done < len(infos):
                done += 1
                yield ours.recv()
        except EOFError:
            yield [("crashed", "its process ended")]
        worker.join()


def _cause(details: str) -> str:
    """A refusal without its names and numbers."""
    found = re.search(r"node '[^']*' \([^)]*\): (.*)", details)
    sentences = (found[1] if found else details).removeprefix("no converter is registered for it. ")
    return re.sub(r"'[^']*'|\[[^]]*\]|\d+", "_", re.split(r"\. |\n", sentences)[0])[:100]


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(description=(__doc__ or "").partition("\n")[0])
    parser.add_argument("ops", nargs="*", help="names as in op_db, such as nn.functional.gelu")
    parser.add_argument("--samples", type=int, default=3, help="for each op, at most")
    parser.add_argument("--verbose", action="store_true", help="print each refusal too")
    parsed = parser.parse_args(arguments)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    infos = [
        info
        for info in op_db
        if torch.float32 in info.supported_dtypes("cpu")
        and info.name in (parsed.ops or [info.name])
        # Their results are whatever the memory held.
        and "empty" not in info.name
        # The first need a GPU, and the second reads past the elements of its input.
        and not info.full_name.startswith(("jiterator", "as_strided.partial_views"))
    ]
    samples: Counter[str] = Counter()
    ops: Counter[str] = Counter()
    refusals = defaultdict(list)
    for info, outcomes in zip(infos, run(infos, parsed.samples), strict=True):
        samples.update(verdict for verdict, _ in outcomes)
        refused = [details for verdict, details in outcomes if verdict == "refused"]
        if outcomes:
            ops["none" if len(refused) == len(outcomes) else "some" if refused else "all"] += 1
        for cause in dict.fromkeys(map(_cause, refused)):
            refusals[cause].append(info.full_name)
        for verdict, details in outcomes:
            if verdict in FAULTS or (parsed.verbose and verdict == "refused"):
                print(f"{verdict.upper()} {info.full_name}: {details}", flush=True)
    for cause, names in sorted(refusals.items(), key=lambda item: -len(item[1])):
        print(f"{len(names)} ops are refused, since {cause}\n    {', '.join(names)}")
    print(f"torch {torch.__version__}; {samples.total()} samples: {dict(samples.most_common())}")
    print(f"{ops.total()} ops, by how many of their samples convert: {dict(ops.most_common())}")
    return int(any(samples[verdict] for verdict in FAULTS))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
