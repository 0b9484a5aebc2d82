"""With `padding_free` and `prefix_sharing`, each architecture has the plain model's gradients."""

import pytest
import torch
import transformers as hf

from tests.ranks import on_ranks, slow
from tests.standins import flash_attention
from tests.tokens.batches import (
    DECODER,
    SIZES,
    VOCABULARY,
    Pair,
    batch_of,
    llama,
    padded_on_both_sides,
    right_padded,
)
from tests.world import data

IMAGE = VOCABULARY - 1
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
GPT2 = {"n_embd": 16, "n_layer": 2, "n_head": 2, "bos_token_id": 1, "eos_token_id": 1}
T5 = {"d_model": 16, "d_kv": 8, "d_ff": 22, "num_layers": 2, "num_heads": 2, "dropout_rate": 0.0}
WINDOWS = {"sliding_window": 3, "layer_types": ["sliding_attention", "full_attention"]}
ROUTER = {"num_local_experts": 4, "output_router_logits": True, "router_aux_loss_coef": 0.5}


def causal(config):
    return hf.AutoModelForCausalLM.from_config(config)


# With each model: the tokens that it computes of `padded_on_both_sides`, and why they are not 17.
MODELS = {
    "flash attention": (lambda: flash_attention.use(llama()), 17, None),
    "sliding window": (lambda: causal(hf.MistralConfig(**DECODER, sliding_window=3)), 17, None),
    "two masks": (lambda: causal(hf.Gemma3TextConfig(**DECODER, **WINDOWS)), 17, None),
    "experts": (lambda: causal(hf.MixtralConfig(**DECODER, **ROUTER)), 17, None),
    "dropout": (lambda: causal(hf.GPT2Config(vocab_size=VOCABULARY, **GPT2)), 21, "dropout"),
    "encoder": (lambda: hf.BertForMaskedLM(hf.BertConfig(**SIZES, **NO_DROPOUT)), 21, "not causal"),
    "hybrid": (
        lambda: causal(hf.Lfm2Config(**DECODER, layer_types=["full_attention", "conv"])),
        19,
        "may mix tokens in 'model.layers.1'",
    ),
    "recurrent": (lambda: causal(hf.MambaConfig(**SIZES, state_size=4)), 21, "'conv1d' may mix"),
    "eager attention": (lambda: llama(attn_implementation="eager"), 36, "'matmul' in 'model.lay"),
    "loop of experts": (
        lambda: causal(hf.MixtralConfig(**DECODER, **ROUTER, experts_implementation="eager")),
        36,
        "is no single graph",
    ),
}
SLOW = "sliding window", "two masks", "dropout", "recurrent", "eager attention", "loop of experts"


@pytest.mark.parametrize("name", [slow(name) if name in SLOW else name for name in MODELS])
@on_ranks(1)
def test_architectures(world, name):
    build, computed, cause = MODELS[name]
    pair = Pair(world, build())
    pair.check(right_padded())
    pair.check(padded_on_both_sides(1, labels_on_padding=True))
    tokens = pair.check(padded_on_both_sides(2))
    assert (tokens["given"], tokens["computed"]) == (36, computed)
    assert any(cause in each for each in tokens["causes"]) if cause else not tokens["causes"]


@pytest.mark.parametrize("name", ["bart", slow("t5")])
@on_ranks(1)
def test_a_decoder_of_the_encoders_length_does_not_take_the_encoders_mask(world, name):
    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 24}
    sides = {f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in sizes.items()}
    config = hf.BartConfig(vocab_size=VOCABULARY, d_model=16, dropout=0.0, use_cache=False, **sides)
    if name == "t5":
        config = hf.T5Config(vocab_size=VOCABULARY, decoder_start_token_id=0, **T5)

    def loss(model, batch):
        targets = batch.pop("labels").clamp(min=3)
        return model(**batch, decoder_input_ids=targets).logits.square().mean()

    pair = Pair(world, hf.AutoModelForSeq2SeqLM.from_config(config))
    pair.check(right_padded(), loss)
    tokens = pair.check(padded_on_both_sides(), loss)
    assert (tokens["given"], tokens["computed"]) == (72, 21 + 36)


@on_ranks(1)
def test_rows_with_equal_ids_share_no_more_than_their_images_do(world):
    vision = hf.CLIPVisionConfig(**{**SIZES, "num_hidden_layers": 1}, image_size=4, patch_size=2)
    config = hf.LlavaConfig(
        vision_config=vision,
        text_config=hf.LlamaConfig(**DECODER),
        image_token_index=IMAGE,
        vision_feature_layer=-1,
    )
    plain = hf.LlavaForConditionalGeneration(config)
    # All images then give equal embeddings, while the projector's gradient tells them apart.
    torch.nn.init.zeros_(plain.model.multi_modal_projector.linear_2.weight)
    batch = batch_of((0, 0, 7, 2), (0, 0, 7, 3), (0, 0, 7, 4))
    batch["input_ids"][:, 1:5] = IMAGE
    pair, images = Pair(world, plain), data(0, shape=(3, 3, 4, 4))
    for chosen, computed in (([0, 1, 2], 30), ([0, 1, 1], 23), ([2, 2, 2], 16)):
        assert pair.check({**batch, "pixel_values": images[chosen]})["computed"] == computed
