"""Fine-tune a causal language model with zerograph.

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/finetune.py --model NAME

The lines marked `# zerograph` shard, save and export the model. Those marked `# ranks` are what
any data-parallel script needs. The rest is a script for one process.
"""

import argparse
import resource
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
import transformers

import zerograph

DEFAULT_MODEL = "distilbert/distilgpt2"


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--model", help=f"a Hugging Face name or folder (default: {DEFAULT_MODEL})")
    add("--text", type=Path, help="a UTF-8 text file (default: Python's language reference)")
    add("--steps", type=int, default=40)
    add("--batch", type=int, default=2, help="sequences for each rank and step")
    add("--seq", type=int, default=128, help="tokens in a sequence")
    add("--lr", type=float, help="default: 1e-4, or 3e-3 for a fresh model")
    add("--stage", type=int, default=3, choices=range(4))
    add("--precision", choices=("fp32", "bf16"), default="fp32")
    add("--backend", choices=("inductor", "eager"), default="inductor")
    add("--config", type=Path, help="a DeepSpeed config file, in place of the three above")
    add("--save", type=Path, help="a folder for the trained model")
    add("--checkpoint", type=Path, help="a folder to save to every ten steps, and to resume from")
    return parser.parse_args()


def read_text(path):
    if path is None:
        from pydoc_data.topics import topics

        return "\n\n".join(topics.values())
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        sys.exit(f"Cannot read {path} as UTF-8 text: {error}")


def load_model(name):
    """Return a model and its tokenizer. Without the hub, the default is a fresh one on bytes."""
    try:
        source = name or DEFAULT_MODEL
        model = transformers.AutoModelForCausalLM.from_pretrained(source)
        return model, transformers.AutoTokenizer.from_pretrained(source)
    except (OSError, ValueError) as error:
        if name is not None:
            sys.exit(f"Cannot load the model '{name}': {error}")
    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 688, "num_hidden_layers": 4}
    config = transformers.LlamaConfig(vocab_size=256, num_attention_heads=4, **sizes)
    return transformers.LlamaForCausalLM(config), None


def peak_memory_mib(device):
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated() / 2**20
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10


def main():
    arguments = parse_arguments()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    text = read_text(arguments.text)
    model, tokenizer = load_model(arguments.model)
    tokens = torch.tensor(tokenizer(text).input_ids if tokenizer else list(text.encode()))
    if len(tokens) < arguments.seq:
        sys.exit(f"The text has {len(tokens)} tokens. Give a longer one, or lower --seq.")

    config = arguments.config or zerograph.Config(  # zerograph
        stage=arguments.stage, precision=arguments.precision, backend=arguments.backend
    )
    model = zerograph.compile(model.train(), config)  # zerograph
    rank, ranks, device = dist.get_rank(), dist.get_world_size(), model.device  # ranks

    def say(message):
        if rank == 0:  # ranks
            print(message, flush=True)

    if tokenizer is None:
        say(f"Cannot get {DEFAULT_MODEL} from the hub, so this trains a small fresh model.")
    say(f"{model.num_parameters() / 1e6:.0f}M parameters, {len(tokens):,} tokens, {ranks} ranks")
    say("The first step compiles the model, which can take a minute or two.")

    rate = arguments.lr or (1e-4 if tokenizer else 3e-3)
    optimizer = torch.optim.AdamW(model.parameters(), lr=rate, fused=True)
    windows = tokens.unfold(0, arguments.seq, 1)
    torch.manual_seed(rank)  # ranks
    done = 0
    if arguments.checkpoint and any(arguments.checkpoint.glob("save-*")):
        done = zerograph.load(arguments.checkpoint, model, optimizer)["step"]  # zerograph
        say(f"Resuming after step {done}")
    losses, since = [], time.perf_counter()
    for step in range(done + 1, arguments.steps + 1):
        batch = windows[torch.randint(len(windows), (arguments.batch,))].to(device)
        loss = model(input_ids=batch, labels=batch, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        is_preempted = arguments.checkpoint and zerograph.should_stop(model)  # zerograph
        if arguments.checkpoint and (step % 10 == 0 or step == arguments.steps or is_preempted):
            progress = {"step": step}
            zerograph.save(arguments.checkpoint, model, optimizer, extra=progress)  # zerograph
        if is_preempted:
            sys.exit(f"Stopped by a signal, and saved step {step}. Run this again to resume.")

        losses.append(loss.detach())
        if step in (done + 1, arguments.steps) or step % 5 == 0:
            total = torch.stack(losses).float().mean()
            dist.all_reduce(total)  # ranks
            mean = total.item() / ranks
            speed = len(losses) * batch.numel() * ranks / (time.perf_counter() - since)
            say(
                f"step {step:4}/{arguments.steps}  loss {mean:6.3f}  {speed:7.0f} tokens/s  "
                f"{peak_memory_mib(device):6.0f} MiB a rank"
            )
            losses, since = [], time.perf_counter()

    say(f"\n{zerograph.explain(model).summary()}")  # zerograph
    if arguments.save:
        zerograph.export(model, arguments.save)  # zerograph
        if rank == 0 and tokenizer:  # ranks
            tokenizer.save_pretrained(arguments.save)
        say(f"Saved to {arguments.save}")


if __name__ == "__main__":
    main()
