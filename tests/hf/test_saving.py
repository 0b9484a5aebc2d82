"""`save_pretrained` and `export` write what a plain model's `save_pretrained` does."""

import copy
import json
import os

import peft
import pytest
import torch
import torch.distributed as dist
import transformers as hf
from safetensors.torch import load_file

import zerograph
from tests.hf.test_hugging_face import both_exports
from tests.hf.test_transformers import DECODER, SIZES, build
from tests.ranks import on_ranks


def llava():
    vision = hf.CLIPVisionConfig(image_size=8, patch_size=4, **SIZES)
    config = hf.LlavaConfig(vision_config=vision, text_config=hf.LlamaConfig(**DECODER))
    return hf.LlavaForConditionalGeneration(config)


def adapted(kind, **options):
    return lambda: peft.get_peft_model(build("llama"), kind(task_type="CAUSAL_LM", **options))


MODELS = {
    "gpt2": lambda: build("gpt2"),
    "mixtral": lambda: build("mixtral"),
    "llava": llava,
    "lora": adapted(peft.LoraConfig, r=2, modules_to_save=["norm"], init_lora_weights=False),
    "prompt tuning": adapted(peft.PromptTuningConfig, num_virtual_tokens=3),
    "p-tuning": adapted(peft.PromptEncoderConfig, num_virtual_tokens=3, encoder_hidden_size=4),
}


def contents(folder):
    readers = {".safetensors": load_file, ".json": lambda path: json.loads(path.read_text())}
    return {
        name: readers.get((folder / name).suffix, os.path.exists)(folder / name)
        for name in os.listdir(folder)
    }


@pytest.mark.parametrize("name", MODELS)
@on_ranks(2)
def test_the_files_equal_a_plain_models(world, tmp_path, name):
    model = MODELS[name]()
    if world.rank == 0:
        copy.deepcopy(model).save_pretrained(tmp_path / "plain")
    world.compile(model).save_pretrained(tmp_path / "own")
    folders = [tmp_path / "own"]
    if name == "p-tuning":
        # PEFT computes the prompt, which takes the model's code.
        zerograph.export(model, tmp_path / "live")
        folders.append(tmp_path / "live")
    else:
        folders += both_exports(world, model, tmp_path)
    expected = contents(tmp_path / "plain")
    for found in map(contents, folders):
        assert found.keys() == expected.keys()
        for file, content in expected.items():
            if file.endswith(".safetensors"):
                torch.testing.assert_close(found[file], content)
            elif file == "config.json":
                assert found[file] == content
    assert all(isinstance(p, torch.distributed.tensor.DTensor) for p in model.parameters())


@on_ranks(2)
def test_save_pretrained_takes_a_state_dict_and_fails_on_all_ranks(world, tmp_path):
    plain = build("llama")
    model = world.compile(copy.deepcopy(plain))
    model.save_pretrained(tmp_path / "shards", state_dict=model.state_dict())
    state = zerograph.full_state_dict(model, rank0_only=True)
    model.save_pretrained(tmp_path / "whole", state_dict=state)
    dist.barrier(world.group)
    for folder in ("shards", "whole"):
        found = load_file(tmp_path / folder / "model.safetensors")
        torch.testing.assert_close(found, plain.state_dict())
    with pytest.raises(zerograph.CheckpointError, match="On rank 0: NotADirectoryError"):
        model.save_pretrained(tmp_path / "whole" / "config.json" / "below")
