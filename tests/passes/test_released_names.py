"""The names that users' passes were written against."""

import zerograph
from tests.models import Stack
from zerograph.passes import ir
from zerograph.planning.planner import Planner
from zerograph.schedule.nodes import AllGather
from zerograph.sharding.backend_traits import NCCL
from zerograph.sharding.layout import build_layout


def test_a_users_pass_reads_the_layout_by_its_released_names():
    seen = {}

    def look(graph, context):
        layout = context.layout
        gathered = [ir.field(node, "unit") for node in ir.calls(graph, AllGather)]
        seen[context.direction] = gathered
        assert context.route == ir.route_of(layout, context.direction) == tuple(gathered)
        assert context.route == getattr(layout, f"{context.direction}_route")
        for unit in gathered:
            for slot in (layout.slots[param] for param in layout.units[unit].params):
                assert (slot.unit, slot.home.master) == (unit, "device")
                assert slot.spread == layout.units[unit].spread
        return graph

    model, config = Stack(depth=4), zerograph.Config(passes=[look], persistence_threshold=0)
    Planner(config, build_layout(model, config, 2), NCCL, model)
    assert len(seen["forward"]) >= 4 and seen["backward"]
