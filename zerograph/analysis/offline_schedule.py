"""`zerograph schedule`: plans a step in one process, with no ranks or weights."""

import argparse
import dataclasses
import warnings

import torch

from zerograph.analysis import model_sources
from zerograph.analysis.explain import explain_pieces, read_assumptions
from zerograph.analysis.explanation import Explanation
from zerograph.capture.offline import capture
from zerograph.config import batch_sizes
from zerograph.config.reader import read_config
from zerograph.init import preflight
from zerograph.optim.from_config import states_kept
from zerograph.planning.planner import Planner
from zerograph.sharding.backend_traits import choose_traits
from zerograph.sharding.layout import build_layout


def explain_offline(arguments: argparse.Namespace) -> Explanation:
    """Trace and plan what the arguments describe."""
    config = read_config(arguments.config)
    # A file is written for one world size, and may be tried here at others.
    _, batch, micro_steps = batch_sizes.solve(vars(config), arguments.world_size)
    optimizer_states = states_kept(config.optimizer)
    if arguments.memory_budget is not None:
        config = dataclasses.replace(config, memory_budget=arguments.memory_budget)
    if arguments.ranks_per_node is not None:
        config = dataclasses.replace(config, ranks_per_node=arguments.ranks_per_node)
    given = read_assumptions(
        arguments.micro_steps or micro_steps,
        arguments.bandwidth,
        arguments.flops,
        arguments.device_memory,
        arguments.host_bandwidth,
        arguments.disk_bandwidth,
    )

    with warnings.catch_warnings(action="ignore"):
        model, example = model_sources.build_model(
            arguments.model,
            arguments.batch or batch,
            arguments.seq,
            arguments.gradient_checkpointing,
        )
        preflight.check_model(model, config)
        device = arguments.device or ("cuda" if torch.cuda.is_available() else "cpu")
        traits = choose_traits("nccl" if device == "cuda" else "gloo", device, arguments.world_size)
        layout = build_layout(model, config, arguments.world_size)
        planner = Planner(config, layout, traits.configured(config), model)
        if arguments.after_pass is not None:
            planner.require_pass(arguments.after_pass)
        cuts = capture(model, example, planner)

    pieces = {cut.direction: [planner.lower(cut)] for cut in cuts}

    def explain() -> Explanation:
        assumptions = dataclasses.replace(given, sizes=example.sizes)
        return explain_pieces(model, planner, pieces, assumptions, optimizer_states)

    # Without a device to measure, "auto" shows the first step, which has no budget.
    if config.memory_budget == "auto" and given.device_memory is not None:
        planner.spend_headroom(given.device_memory - explain().to_dict()["memory"]["peak_bytes"])
    return explain()
