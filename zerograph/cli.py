"""The `zerograph` command."""

import argparse
import contextlib
import gc
import logging
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

import torch

import zerograph
from zerograph.analysis.assumptions import DEFAULTS
from zerograph.analysis.explanation import FORMATS
from zerograph.checkpoint.export import export_checkpoint
from zerograph.commands import config_check, plan, run
from zerograph.commands.offline_schedule import explain_offline
from zerograph.config import DTYPES
from zerograph.errors import ConfigError, ZerographError
from zerograph.memory.rates import GPUS
from zerograph.quantities import parse_count


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"zerograph: {message}. See {self.prog} --help.\n")


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"'{text}' is not a whole number, 1 or more")
    return int(text)


def _tokens(text: str) -> int:
    if not (count := parse_count(text)):
        raise argparse.ArgumentTypeError(f"'{text}' is not a number of tokens, such as 4M")
    return count


def _add_job_arguments(add: Callable[..., object]) -> None:
    """Add the model and the machine, which `schedule` and `plan` both take."""
    add("model", metavar="MODEL", help="a Hugging Face name or folder, or package.module:factory")
    add("--config", type=Path, metavar="FILE", help="a DeepSpeed config file (default: stage 3)")
    add("--world-size", type=_positive, required=True, metavar="N", help="the number of ranks")
    add("--ranks-per-node", type=_positive, metavar="L", help="default: the config's, or all")
    add("--seq", type=_positive, metavar="S", help="the sequence length (default: up to 2048)")
    add("--lora", type=_positive, metavar="RANK", help="train adapters on all linear layers")
    add("--load-in-4bit", action="store_true", help="freeze them as bitsandbytes' NF4 does")
    for flag, kind in (("--tp", "tensor"), ("--ep", "expert")):
        add(flag, type=_positive, default=1, metavar="N", help=f"of transformers' {kind} plan")
    add("--sp", type=_positive, metavar="N", help="the ranks that split each sequence")
    add("--gpu", type=str.lower, choices=GPUS, help="sets the memory and the rates")
    add("--device", choices=("cpu", "cuda"), help="gloo or NCCL (default: as on this machine)")
    add("--device-memory", metavar="SIZE", help="what the peak must fit, such as 80GiB")
    for name, meaning in {
        "bandwidth": "sent by a rank",
        "inter_node_bandwidth": "sent by a rank to other nodes",
        "host_bandwidth": "copied to or from the host",
        "disk_bandwidth": "read or written on NVMe",
        "flops": "computed by a rank",
        "memory_bandwidth": "moved in the device's memory by experts' products",
    }.items():
        default = DEFAULTS.get(name, "no limit of its own")
        add(f"--{name.replace('_', '-')}", metavar="RATE", help=f"{meaning} (default: {default})")
    add("--latency", metavar="TIME", help="of a collective, such as 50us (default: none)")
    add("--expert-latency", metavar="TIME", help="of each expert's product (default: none)")
    add("--transfers-use-cores", action="store_true", help="as on CPUs whose cores all compute")


def parse_arguments(words: Sequence[str] | None) -> argparse.Namespace:
    parser = _Parser(prog="zerograph", description=zerograph.__doc__, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=zerograph.__version__)
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str) -> Callable[..., object]:
        """Add a command, and return the function that adds its arguments."""
        own = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        return own.add_argument

    add = command("schedule", "plan a step and predict its cost, with no GPU, ranks or weights")
    _add_job_arguments(add)
    add("--batch", type=_positive, metavar="B", help="micro-batch (default: the config's, or 1)")
    add("--micro-steps", type=_positive, metavar="M", help="default: the config's, or 1")
    add("--by-layer", action="store_true", help="run the micro-steps as zerograph.accumulate does")
    add("--memory-budget", metavar="SIZE", help="in place of the config's")
    add("--memory-limit", metavar="SIZE", help="in place of the config's")
    add("--gradient-checkpointing", action="store_true", help="of a Hugging Face model")
    add("--format", choices=FORMATS, default="text")
    add("--formulas", action="store_true", help="add the formulas to the text")
    add("--after-pass", metavar="NAME", help="show the graph as this pass leaves it")

    add = command("plan", "search the settings and the micro-batch for the fastest step that fits")
    _add_job_arguments(add)
    add("--tokens-per-step", type=_tokens, metavar="T", help="of all ranks together, such as 4M")
    add("--host-memory", metavar="SIZE", help="for a rank's offload (default: twice the device's)")
    add("--out", type=Path, metavar="FILE", help="write the best settings as a config file")
    add("--format", choices=("text", "json"), default="text")

    add = command("check", "print what a config file resolves to, and what becomes of each key")
    add("file", type=Path, metavar="FILE", help="a DeepSpeed config, as JSON, Hjson or YAML")
    add("--world-size", type=_positive, metavar="N", help="also work out the batch sizes")
    add("--format", choices=("text", "json"), default="text")

    add = command("export", "write a checkpoint's weights as safetensors, with no GPU or ranks")
    add("checkpoint", type=Path, metavar="CHECKPOINT", help="the path given to zerograph.save")
    add("folder", type=Path, metavar="FOLDER")
    add("--dtype", choices=DTYPES, help="of the floating parameters (default: the masters')")
    add("--key", help="the entry to export from an FSDP2 checkpoint that has several models")

    add = command("run", "run a command in which deepspeed and its launcher are zerograph's")
    add("words", nargs=argparse.REMAINDER, metavar="COMMAND ...")
    arguments = parser.parse_args(words)
    if "device" in arguments and arguments.device is None:
        arguments.device = "cuda" if arguments.gpu or torch.cuda.is_available() else "cpu"
    return arguments


def _schedule(arguments: argparse.Namespace) -> str:
    if arguments.after_pass is not None and arguments.format not in FORMATS[:2]:
        raise ConfigError("--after-pass shows text or json. Choose one with --format.")
    explanation = explain_offline(arguments)
    output = explanation.render(arguments.format, after_pass=arguments.after_pass)
    if arguments.formulas and arguments.format == "text":
        output += f"\n\n{explanation.formulas()}"
    return output


def _export(arguments: argparse.Namespace) -> str:
    dtype, keys = DTYPES.get(arguments.dtype), [arguments.key] if arguments.key else []
    count = export_checkpoint(arguments.checkpoint, arguments.folder, dtype, keys)
    return f"Wrote {count} tensors to {arguments.folder}"


def _on_a_deep_stack(command: Callable[..., str], arguments: argparse.Namespace) -> str:
    """Run a command with 1 MiB of Python's frame stack mapped in advance.

    Python maps that stack in small chunks, and unmaps each as soon as it is empty, which a trace's
    deep recursion makes it do all the time. This frame is so large that it gets a chunk of twice
    its size, whose other half holds all calls inside it.
    """
    return command(arguments)


_on_a_deep_stack.__code__ = _on_a_deep_stack.__code__.replace(co_stacksize=2**17)


def main(words: Sequence[str] | None = None) -> None:
    """Run the command. A failure is a line for each problem on standard error, and status 1."""
    arguments = parse_arguments(words)
    commands = {"schedule": _schedule, "plan": plan.run, "check": config_check.run}
    commands |= {"export": _export, "run": lambda arguments: run.execute(arguments.words)}
    # As with `python -m`, factories and passes may lie in the working directory. But code that
    # came with a model never runs.
    if "model" in arguments and Path(arguments.model).resolve() != Path.cwd():
        sys.path.insert(0, os.getcwd())
    # torch logs a traceback for each op that fails on fake tensors, before it raises.
    logging.disable(logging.ERROR)
    # Tracing makes millions of objects that live on, which the collector would pass many times.
    thresholds = gc.get_threshold()
    gc.set_threshold(200_000, 50, 1000)
    try:
        # What the model's code prints must not end up in the JSON.
        with contextlib.redirect_stdout(sys.stderr), warnings.catch_warnings(record=True) as notes:
            output = _on_a_deep_stack(commands[arguments.command], arguments)
    except ConfigError as error:
        sys.exit(f"zerograph: {error}")
    except Exception as error:
        kind = "" if isinstance(error, ZerographError) else f"{type(error).__name__}: "
        sys.exit(f"zerograph: {kind}{' '.join(str(error).split())}")
    finally:
        logging.disable(logging.NOTSET)
        gc.set_threshold(*thresholds)
    for note in notes:
        print(f"zerograph: {note.message}", file=sys.stderr)
    try:
        print(output.encode(errors="backslashreplace").decode(), flush=True)
    except BrokenPipeError:
        # A pager has quit. Python would flush again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
