"""The levels at which a block's backward graph computes its forward's results again.

The recomputation is part of the backward graph, whose unit is gathered anyway. So a level changes
no all-gather or reduction, and each rank chooses its own.
"""

import operator

from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from zerograph.passes import ir
from zerograph.passes.redistribute import is_exchange
from zerograph.schedule.plan import Level


def tag(node: fx.Node, level: Level) -> None:
    """Tell the partitioner whether to save a forward node, unless a checkpoint has done so."""
    if level is Level.EVERYTHING or node.op != "call_function" or "recompute" in node.meta:
        return
    # The items of a tuple share its fate.
    source = node.all_input_nodes[0] if node.target is operator.getitem else node
    is_saved = level <= Level.ATTENTION and ir.is_attention(source)
    is_saved |= level <= Level.PRODUCTS and ir.is_product(source)
    # A block's input is saved as its list of tokens.
    is_saved |= _picks_from_input(source)
    # The ranks that split a sequence agree on any level that repeats an exchange.
    is_saved |= level <= Level.PRODUCTS and is_exchange(source)
    # Other ranks choose their own levels, and would not take part in a collective's repetition.
    is_saved |= ir.is_collective(source)
    policy = CheckpointPolicy.MUST_SAVE if is_saved else CheckpointPolicy.PREFER_RECOMPUTE
    node.meta["recompute"] = policy


def _picks_from_input(node: fx.Node) -> bool:
    """Whether the node takes rows of one of the graph's inputs, at positions that another gives."""
    if ir.op_name(node) not in ("index", "index_select") or len(node.all_input_nodes) != 2:
        return False
    source, positions = node.all_input_nodes
    while ir.is_view(source):
        source = source.all_input_nodes[0]
    return source.op == positions.op == "placeholder"


def tag_forward(joint: fx.Graph, level: Level) -> None:
    """Tag all nodes of a block's joint graph that do not depend on a gradient."""
    backward = ir.descendants(joint, filter(ir.is_tangent, joint.nodes))
    for node in joint.nodes:
        if node not in backward:
            tag(node, level)
