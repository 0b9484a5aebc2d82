"""Single messages, casts, the chunked loss and recomputation change no result on `cuda`."""

from tests.capture import test_input_casts, test_loss_chunking, test_random_ops
from tests.comm import test_drawn_layouts
from tests.ranks import on_ranks


@on_ranks(2)
def test_gradients_of_drawn_layouts(world):
    test_drawn_layouts.check_many(world, range(400, 425))


@on_ranks(1)
def test_the_heads_gradient_in_bf16(world):
    test_loss_chunking.test_the_heads_gradient_in_bf16_is_as_exact_as_that_of_the_plain_loss(
        world.device
    )


@on_ranks(1)
def test_features_go_into_every_kind_of_layer(world):
    test_input_casts.test_features_go_into_every_kind_of_layer.body(world, "eager")


@on_ranks(1)
def test_a_checkpoint_repeats_the_draws_of_the_forward(world):
    test_random_ops.test_a_checkpoint_repeats_the_draws_of_the_forward.body(world, "eager")
