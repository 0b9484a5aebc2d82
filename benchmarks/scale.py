"""What grows with the model, and what with the number of ranks."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import zerograph
from benchmarks import sizes
from benchmarks.contenders import Setting
from benchmarks.measure import WARM_UP_STEPS, Runner, largest, resident_peak, restart_peak
from benchmarks.workloads import model_config
from zerograph.analysis.trace import capture
from zerograph.commands import model_sources
from zerograph.planning.planner import Planner
from zerograph.schedule.nodes import Start
from zerograph.schedule.order import order_of
from zerograph.sharding.backend_traits import choose_traits
from zerograph.sharding.layout import build_layout

_WORLD_SIZES = (2, 64, 512, 4096)
_MOST_ROUNDS = 3

Figures = dict[str, dict[str, float]]


def training(model_name: str | None, setting: Setting, times: int, rounds: int) -> dict[str, float]:
    """It must be the first of its process. The peak is that of building, compiling and training."""
    with sizes.as_folder(sizes.enlarged(model_name, times)) as folder:
        # This imports the model's code, which belongs to the baseline.
        parameters = model_sources.build_model(folder, None, None, False)[0].num_parameters()
        baseline = restart_peak()
        runner = Runner("zerograph", folder, setting)
    runner.warm_up()
    for _ in range(min(rounds, _MOST_ROUNDS)):
        runner.step()
    return {
        "parameters (M)": parameters / 1e6,
        "step (s)": statistics.median(runner.seconds[WARM_UP_STEPS:]),
        "peak above imports (MiB)": largest(resident_peak() - baseline) / 2**20,
    }


def by_size(launch: Callable[..., Any]) -> Figures:
    """The last row is 1 for what grows as the parameters do."""
    small, large = launch(times=1), launch(times=10)
    growth = {figure: large[figure] / small[figure] for figure in small}
    relative = {figure: own / growth["parameters (M)"] for figure, own in growth.items()}
    return {"1x": small, "10x": large, "ratio": growth, "over the parameters' ratio": relative}


def planning(model_name: str | None, setting: Setting, rounds: int) -> Figures:
    """Median seconds in one process. The graph is traced once, since it knows no world size."""
    workload = setting.workload
    with sizes.as_folder(model_config(model_name)) as folder:
        model, example = model_sources.build_model(folder, workload.batch, workload.sequence, False)
    config = zerograph.Config(precision="bf16" if setting.bf16 else None)

    def planner_for(layout: Any) -> Planner:
        return Planner(config, layout, choose_traits("nccl", "cuda", layout.world_size), model)

    cuts = capture(model, example, planner_for(build_layout(model, config, _WORLD_SIZES[0]))).graphs

    def laps(ranks: int) -> tuple[float, ...]:
        start = time.perf_counter()
        layout = build_layout(model, config, ranks)
        laid_out = time.perf_counter()
        planner = planner_for(layout)
        planned = time.perf_counter()
        for cut in cuts:
            order = order_of(layout, cut.direction, [planner.lower(cut)])
            planner.scheduler().schedule(order, Start())
        end = time.perf_counter()
        return laid_out - start, planned - laid_out, end - planned, end - start

    runs = [{ranks: laps(ranks) for ranks in _WORLD_SIZES} for _ in range(rounds)]
    return {
        f"{ranks} ranks": {
            figure: statistics.median(run[ranks][lap] for run in runs)
            for lap, figure in enumerate(("layout", "planner", "schedules", "in all"))
        }
        for ranks in _WORLD_SIZES
    }
