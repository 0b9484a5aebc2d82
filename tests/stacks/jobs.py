"""Small jobs for the Trainer and for TRL, which load their model from a folder as users' do."""

import gc
import tempfile

import datasets
import peft
import tokenizers
import torch
import torch.distributed as dist
import transformers
import trl

from tests import overhead
from tests.hf.test_transformers import DECODER, VOCABULARY, build, tokens

ROWS = [tokens(row, length=3 + row % 4)[0].tolist() for row in range(48)]
TEXTS = [" ".join(f"w{token}" for token in row) + " " for row in ROWS]
ARGUMENTS = {
    "report_to": "none",
    "disable_tqdm": True,
    "log_level": "error",
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "max_steps": 4,
    "learning_rate": 0.1,
    "adam_epsilon": 0.01,
    "max_grad_norm": 0.4,
    "save_steps": 2,
    "logging_steps": 1,
    "bf16": False,
}


def freeze_imports():
    """Keep the libraries' objects out of the full collections that Accelerate runs for each job."""
    # These load on first use.
    assert trl.SFTTrainer and peft.LoraConfig and transformers.LlamaForCausalLM
    gc.freeze()
    overhead.use_huge_pages()


def tokenizer():
    words = {f"w{number}": number for number in range(VOCABULARY)}
    plain = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w1"))
    plain.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=plain, pad_token="w0", eos_token="w2"
    )


def write_models(folder):
    """Save two language models, a reward model and an encoder, once for all ranks."""
    if not dist.is_initialized() or dist.get_rank() == 0:
        torch.manual_seed(0)
        config = transformers.LlamaConfig(**DECODER, num_labels=1, pad_token_id=0)
        reward = transformers.LlamaForSequenceClassification(config)
        models = {"base": build("llama"), "reward": reward, "bert": build("bert")}
        deep = transformers.LlamaConfig(**DECODER | {"num_hidden_layers": 4})
        for name, model in (models | {"deep": transformers.LlamaForCausalLM(deep)}).items():
            model.save_pretrained(folder / name)
            tokenizer().save_pretrained(folder / name)
    if dist.is_initialized():
        dist.barrier()


def make(job, folder, output, mixins=(), options=(), model="base", **settings):
    """Build the trainer of a job such as "dpo", "dpo-lora" or "grpo-sync"."""
    kind, _, variant = job.partition("-")
    settings, options = ARGUMENTS | settings, dict(options)
    if variant == "sync":
        settings |= {"sync_ref_model": True, "ref_model_sync_steps": 1}
    if variant in ("adafactor", "adamw_bnb_8bit"):
        settings |= {"optim": variant, "learning_rate": 0.01}
    if variant == "precompute":
        settings["precompute_ref_log_probs"] = True
    if variant == "qlora":
        options["quantization_config"] = transformers.BitsAndBytesConfig(load_in_4bit=True)
    if variant.endswith("lora"):
        options["peft_config"] = peft.LoraConfig(r=2, target_modules=["q_proj", "up_proj"])
    data = {"input_ids": ROWS}
    if kind == "dpo":
        data = {"prompt": TEXTS[:16], "chosen": TEXTS[16:32], "rejected": TEXTS[32:]}
    if kind == "grpo":
        data = {"prompt": TEXTS}
        settings |= {"num_generations": 2, "max_completion_length": 4, "beta": 0.1}
        options["reward_funcs"] = [even_words, str(folder / "reward")]
    trainer, arguments = {
        "trainer": (transformers.Trainer, transformers.TrainingArguments),
        "sft": (trl.SFTTrainer, trl.SFTConfig),
        "dpo": (trl.DPOTrainer, trl.DPOConfig),
        "grpo": (trl.GRPOTrainer, trl.GRPOConfig),
    }[kind]
    # At stage 3 the arguments come first, so that the model loads into shards.
    args, model = arguments(str(folder / output), **settings), str(folder / model)
    torch.manual_seed(0)
    if kind == "trainer":
        model = transformers.AutoModelForCausalLM.from_pretrained(model)
        options["data_collator"] = transformers.DataCollatorForLanguageModeling(tokenizer(), False)
    dataset = datasets.Dataset.from_dict(data)
    if variant == "precompute":
        # TRL shares the reference's results between the ranks through the data set's files.
        if dist.get_rank() == 0:
            dataset.save_to_disk(path := tempfile.mkdtemp(dir=folder))
        dist.broadcast_object_list(paths := [path if dist.get_rank() == 0 else None])
        dataset = datasets.load_from_disk(paths[0])
    return type(trainer.__name__, (*mixins, trainer), {})(
        model=model,
        args=args,
        train_dataset=dataset,
        processing_class=tokenizer(),
        **options,
    )


def even_words(completion_ids, **_):
    return [float(sum(token % 2 == 0 for token in row)) for row in completion_ids]


def figures(trainer):
    logs = trainer.state.log_history
    return {key: [float(log[key]) for log in logs if key in log] for key in ("loss", "grad_norm")}
