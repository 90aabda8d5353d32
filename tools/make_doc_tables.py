"""Fill the tables in docs/ from the registry, the targets and the rules.

A table stands between `<!-- table: NAME -->` and `<!-- end -->`. Run this after changing any of
the three; with --check it changes nothing, and fails if a page is out of date.
"""

import argparse
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path

import npubridge.converters  # noqa: F401  (registers the built-in converters)
from npubridge import fusions
from npubridge.frontend.registry import converters
from npubridge.ir.ops import SPECS
from npubridge.ir.rewrite import Rule, common_subexpression
from npubridge.layout.ranks import lower_rank
from npubridge.layout.views import depth_to_space
from npubridge.lowering import activations, attention, basics, clamps, norms, tunings
from npubridge.targets import BUILT_IN, Target
from npubridge.targets.target import ANY_VERSION
from npubridge.tflite.versions import needed_runtime

DOCS = Path(__file__).resolve().parent.parent / "docs"
# The U55 and U65 have the rules of ethos-u.
DISTINCT = [target for target in BUILT_IN if target.name not in ("ethos-u55", "ethos-u65")]
REGION = re.compile(r"(<!-- table: ([\w -]+) -->\n).*?(<!-- end -->)", re.DOTALL)


def table(heading: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = (heading, ["---"] * len(heading), *rows)
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def listed(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def source_ops(framework: str) -> str:
    families = defaultdict(list)
    for each in converters():
        package, _, family = each.function.__module__.rpartition(".")
        if package.startswith("npubridge.converters") and each.framework in (None, framework):
            families[family].append(".".join(filter(None, (each.domain, each.op_type))))
    rows = [(family, listed(names)) for family, names in sorted(families.items())]
    return table(("Family", f"Op types ({sum(map(len, families.values()))})"), rows)


def overview() -> str:
    def row(target: Target) -> Sequence[str]:
        subgraphs = "the first" if target.first_subgraph_only else target.max_subgraphs or "any"
        runtime = ".".join(map(str, target.newest_runtime or ["any"]))
        return f"`{target.name}`", ", ".join(target.precisions), str(subgraphs), runtime

    return table(("Target", "Precisions", "Subgraphs", "Newest TFLite"), map(row, BUILT_IN))


def support() -> str:
    def cell(name: str, target: Target) -> str:
        newest = target.newest_runtime
        if name not in target.ops or (newest and needed_runtime(name, 1) > newest):
            return ""
        return "yes" if target.ops[name] == ANY_VERSION else f"to v{target.ops[name]}"

    names = sorted({name for target in DISTINCT for name in target.ops})
    rows = [(name, *(cell(name, target) for target in DISTINCT)) for name in names]
    return table(("Operator", *(target.name for target in DISTINCT)), rows)


def constraints(target: Target) -> str:
    doubts = [*(each for each in target.constraints if each.uncertain), *target.caveats]
    firm = [each for each in (*target.constraints, *target.mended) if not each.uncertain]
    rows = [
        (", ".join(each.ops.split()) or "all", each.reason, otherwise)
        for group, otherwise in ((firm, "CPU"), (doubts, "uncertain"))
        for each in group
    ]
    return table(("Operators", "Condition", "Otherwise"), rows)


def described(rule: Rule) -> tuple[str, str]:
    mark = " *Approximate.*" * rule.approximate + " *Integer files only.*" * rule.quantized_only
    return f"`{rule.name}`", rule.summary.replace("*", r"\*") + mark


def rewrites() -> str:
    users = defaultdict(list)
    for target in DISTINCT:
        for rule in (*target.rewrites, *target.tunings):
            users[rule].append(target.name)
    everyone = [target.name for target in DISTINCT]
    groups = {tuple(everyone): "all", tuple(everyone[:-1]): "all NPUs"}
    rows = [
        (*described(rule), groups.get(tuple(names)) or ", ".join(names))
        for rule, names in users.items()
    ]
    return table(("Rewrite", "What it does", "Open to"), rows)


def lowerings() -> str:
    wholes = (norms.decompose_normalize, norms.two_pass_norm, attention.late_division)
    others = (attention.two_level_softmax, attention.matmul_as_products, activations.gelu_as_cubic)
    exact = (activations.gelu_as_erf, tunings.large_average_as_means, tunings.wide_dense_as_conv)
    last = (clamps.clip_as_add, clamps.clip_as_extremes, lower_rank, depth_to_space)
    rules = (*wholes, *others, *exact, *basics.RULES, *last)
    return table(("Rewrite", "What it does"), map(described, rules))


def fusion_rules() -> str:
    late = (clamps.fuse_activation, clamps.clip_into_range, clamps.affine_as_depthwise)
    rules = (
        *fusions.fusions(),
        *fusions.WINDOWS,
        *fusions.FOR_INTEGERS,
        *late,
        common_subexpression,
    )
    return table(("Fusion", "What it does"), map(described, rules))


def ir_ops() -> str:
    families = defaultdict(list)
    for name, spec in SPECS.items():
        families[spec.layout.name.lower()].append(name)
    orders = {
        "elementwise": "any; operands have equal rank",
        "any": "any; `axis`, `axes` and per-axis attributes follow it",
        "last": "works along the last axis",
        "fixed": "fixed; images are NHWC",
    }
    return table(("Axis order", "Ops"), ((text, listed(families[k])) for k, text in orders.items()))


TABLES: dict[str, Callable[[], str]] = {
    **{f"{name} ops": partial(source_ops, name) for name in ("onnx", "paddle", "tflite")},
    **{f"{target.name} constraints": partial(constraints, target) for target in BUILT_IN},
    "targets": overview,
    "support": support,
    "rewrites": rewrites,
    "lowerings": lowerings,
    "fusions": fusion_rules,
    "ir ops": ir_ops,
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="only name the pages that are stale")
    check, stale = parser.parse_args().check, False
    for page in sorted(DOCS.glob("*.md")):
        old = page.read_text(encoding="utf-8")
        new = REGION.sub(lambda found: f"{found[1]}{TABLES[found[2]]()}{found[3]}", old)
        if new != old and check:
            print(f"docs/{page.name} is out of date. Run tools/make_doc_tables.py.")
            stale = True
        elif new != old:
            page.write_text(new, encoding="utf-8")
    return int(stale)


if __name__ == "__main__":
    sys.exit(main())
