"""The limit holds for models whose shapes and branches depend on their data."""

import copy

import diffusers
import pytest
import torch
import torch.nn.functional as F
import transformers as hf

import zerograph
from tests.hf.test_transformers import tokens
from tests.memory.steps import MIB, Limited, check, levels
from tests.ranks import on_ranks, slow
from tests.world import capture, data

pytestmark = pytest.mark.shares_graphs

TEXT = {"vocab_size": 256, "hidden_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2}
IMAGE, START = 255, 254


@pytest.mark.parametrize("more_rows", [0, slow(4)])
@on_ranks(1)
def test_qwen3_vl_with_images(world, more_rows):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
    text = TEXT | {"intermediate_size": 128, "num_hidden_layers": 6, "head_dim": 16}
    vision = {"depth": 4, "hidden_size": 32, "intermediate_size": 128, "num_heads": 2}
    vision |= {"patch_size": 2, "out_hidden_size": 32, "deepstack_visual_indexes": [1]}
    config = hf.Qwen3VLConfig(
        text_config=text | {"rope_parameters": rope},
        vision_config=vision | {"num_position_embeddings": 16},
        image_token_id=IMAGE,
        vision_start_token_id=START,
    )

    def loss(model, step, rank):
        rows = 24 + more_rows * (step % 2)
        ids = tokens(step, rank, length=768)[:1]
        ids[0, 0], ids[0, 1 : 1 + rows * 8] = START, IMAGE
        return model(
            input_ids=ids,
            labels=ids,
            mm_token_type_ids=(ids == IMAGE).int(),
            pixel_values=data(step, rank, shape=(rows * 32, 24)),
            image_grid_thw=torch.tensor([[1, rows, 32]]),
        ).loss

    source = hf.Qwen3VLForConditionalGeneration(config)
    with capture(False):
        assert Limited(world, source, 1).minimum(loss) > 4
    planned = zerograph.explain(check(world, source, loss, 14).model).memory_plan.levels
    assert {"model.visual.blocks.3", "model.language_model.layers.5"} <= planned.keys()


@on_ranks(1)
def test_qwen3_moe_with_its_routers_loss_at_several_lengths(world):
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
    config = hf.Qwen3MoeConfig(**TEXT, **experts, num_hidden_layers=8, router_aux_loss_coef=0.5)

    def loss(model, step, rank):
        ids = tokens(step, rank, length=(384, 448, 416, 448)[step])
        return model(input_ids=ids, labels=ids, output_router_logits=True).loss

    check(world, hf.Qwen3MoeForCausalLM(config), loss, 20)


@on_ranks(1)
def test_whisper(world):
    sizes = {"layers": 4, "attention_heads": 2, "ffn_dim": 128}
    config = hf.WhisperConfig(
        **{f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in sizes.items()},
        **dict.fromkeys(["pad_token_id", "bos_token_id", "decoder_start_token_id"], 1),
        vocab_size=256,
        d_model=32,
        num_mel_bins=8,
        eos_token_id=2,
        max_source_positions=400,
    )

    def loss(model, step, rank):
        features = data(step, rank, shape=(2, 8, 800))
        return model(input_features=features, labels=tokens(step, rank, length=200)).loss

    check(world, hf.WhisperForConditionalGeneration(config), loss, 8)


@on_ranks(1)
def test_flux_fits_where_its_own_checkpointing_does(world):
    widths = {"in_channels": 4, "joint_attention_dim": 16, "pooled_projection_dim": 16}
    heads = {"attention_head_dim": 16, "num_attention_heads": 2, "axes_dims_rope": (4, 6, 6)}
    source = diffusers.FluxTransformer2DModel(num_layers=3, num_single_layers=4, **widths, **heads)

    def loss(model, step, rank):
        latents = data(step, rank, shape=(2, 512, 4))
        output = model(
            hidden_states=latents,
            encoder_hidden_states=data(step, rank, shape=(2, 64, 16)),
            pooled_projections=data(step, rank, shape=(2, 16)),
            timestep=torch.tensor([0.2, 0.7]),
            img_ids=data(0, shape=(512, 3)),
            txt_ids=torch.zeros(64, 3),
        )
        return F.mse_loss(output.sample, latents)

    flagged = copy.deepcopy(source)
    flagged.enable_gradient_checkpointing()
    with capture(False):
        own = max(Limited(world, flagged, None).train(loss, steps=2).peaks) / MIB
    Limited(world, source, 1.05 * own).train(loss, steps=2)
    limited = check(world, flagged, loss, 2.5 * own)
    assert "products" in levels(limited.model) and not zerograph.explain(limited.model).read_eagerly
