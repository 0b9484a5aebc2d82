"""The report of the key `flops_profiler`, from the FLOPs of the captured graphs."""

from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any


def print_profile(
    engine: Any,
    flops: Mapping[tuple[int, ...], float],
    forwards: int,
    milliseconds: Mapping[str, float],
    *,
    module_depth: int = -1,
    top_modules: int = 1,
    detailed: bool = True,
    output_file: str = "",
    recompute_fwd_factor: float = 0,
    profile_step: int = 1,
) -> None:
    """Report a step's mean forward, given the FLOPs of all by the parameters that they involve."""
    specs = engine._zero_state.layout.specs
    paths = [tuple(spec.name.split(".")[:-1]) for spec in specs]
    params, macs = Counter[tuple[str, ...]](), Counter[tuple[str, ...]]()
    for spec, path in zip(specs, paths, strict=True):
        params.update(dict.fromkeys(_with_parents(path), spec.numel))
    for involved, count in flops.items():
        # Attention has no weight, and counts for the module that holds all those of its graph.
        holders = [set(_with_parents(paths[param])) for param in involved] or [{()}]
        macs.update(dict.fromkeys(set.intersection(*holders), round(count / 2 / forwards)))

    def describe(path: tuple[str, ...]) -> str:
        counts = ("Params", params), ("MACs", macs)
        shares = (f"{_si(of[path])}= {of[path] / (of[()] or 1):.2%} {n}" for n, of in counts)
        return f"{'.'.join(path) or type(engine.module).__name__}: {', '.join(shares)}"

    summary = _summary(engine, params[()], macs[()], forwards, milliseconds, recompute_fwd_factor)
    lines = [_rule("DeepSpeed Flops Profiler"), f"Profile Summary at step {profile_step}:"]
    lines += [f"{label + ':':<72}{value}" for label, value in summary.items()]
    lines.append(_rule("Aggregated Profile per GPU"))
    deepest = max(map(len, params))
    for depth in range(1 + (deepest if module_depth < 0 else min(deepest, module_depth))):
        modules = sorted((path for path in params if len(path) == depth), key=lambda p: -macs[p])
        lines += [f"depth {depth}:", *(f"    {describe(path)}" for path in modules[:top_modules])]
    if detailed:
        lines.append(_rule("Detailed Profile per GPU"))
        lines += ["  " * len(path) + describe(path) for path in params]
    if output_file:
        Path(output_file).parent.mkdir(parents=True, exist_ok=True)
        Path(output_file).write_text("\n".join([*lines, ""]))
    else:
        print(*lines, sep="\n", flush=True)


def _summary(
    engine: Any,
    params: int,
    macs: int,
    forwards: int,
    milliseconds: Mapping[str, float],
    recomputed: float,
) -> dict[str, Any]:
    """Return DeepSpeed's figures under its labels. Code outside a graph has no FLOPs to show."""
    fwd, bwd = (milliseconds[name] / 1000 / forwards for name in ("fwd", "bwd"))
    step = milliseconds["step"] / 1000
    whole, flops = fwd + bwd + step / forwards, 2 * macs
    rows = {"world size": engine.world_size, "data parallel size": engine.dp_world_size}
    if batch := engine._batches.micro:
        rows |= {"batch size per GPU": batch}
    rows |= {"params per GPU": _si(params)}
    times = {"fwd": fwd, "bwd": bwd, "step": step, "iter": whole}
    rows |= {f"{name} latency": f"{1000 * seconds:.2f} ms" for name, seconds in times.items()}
    if macs:
        both = 3 + recomputed
        rates = {
            "fwd FLOPS per GPU = fwd flops per GPU / fwd latency": flops / fwd,
            f"FLOPS per GPU = {both:g} * fwd flops per GPU / iter latency": both * flops / whole,
        }
        rows |= {"fwd MACs per GPU": f"{_si(macs)}MACs", "fwd flops per GPU": _si(flops)}
        rows |= {label: f"{_si(rate)}FLOPS" for label, rate in rates.items()}
    return rows | (
        {"samples/second": f"{batch * engine.dp_world_size / whole:.2f}"} if batch else {}
    )


def _with_parents(path: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    return (path[:depth] for depth in range(len(path) + 1))


def _si(count: float) -> str:
    """Write a count with its prefix, as in `"1.5 G"`."""
    power = min(4, (len(str(int(count))) - 1) // 3)
    return f"{count / 1000**power:.5g} {' KMGT'[power].strip()}"


def _rule(title: str) -> str:
    return f" {title} ".center(78, "-")
