"""The `deepspeed` launcher, which translates its flags into torchrun's."""

import argparse
import os
import re
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

from zerograph.commands import run
from zerograph.errors import ConfigError

# Accelerate imports this name.
DEEPSPEED_ENVIRONMENT_NAME = ".deepspeed_env"

# Each host's name, with the numbers of the devices that get a rank.
Hosts = dict[str, list[int]]


def parse_args(args: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="deepspeed", description="zerograph's launcher")
    add = parser.add_argument
    add("--num_gpus", "--num_accelerators", type=int, default=-1, help="the ranks on each node")
    add("--num_nodes", type=int, default=-1)
    add(
        "-H", "--hostfile", type=Path, default="/job/hostfile", help="lines such as 'node1 slots=8'"
    )
    add("-i", "--include", default="", help="such as localhost:0,2 or node1@node2:0,1")
    add("-e", "--exclude", default="", help="in the same form")
    add("--master_addr", default="")
    add("--master_port", type=int, default=29500)
    add("--no_ssh", action="store_true", help="you start this command on each node")
    add("--node_rank", type=int, default=-1, help="with --no_ssh")
    add("--module", action="store_true", help="run the script as python -m does")
    add("--no_python", action="store_true", help="run the script itself")
    add("--no_local_rank", action="store_true", help="do not pass --local_rank to the script")
    add("--enable_each_rank_log", metavar="FOLDER", help="write each rank's output there")
    for flag in ("launcher", "launcher_args", "bind_core_list", "ssh_port", "log_level"):
        add(f"--{flag}", help="has no effect")
    for flag in ("no_ssh_check", "force_multi", "save_pid", "bind_cores_to_rank"):
        add(f"--{flag}", action="store_true", help="has no effect")
    add("-q", "--quiet", action="store_true", help="has no effect")
    add("user_script")
    add("user_args", nargs=argparse.REMAINDER)
    return parser.parse_args(args)


def main(args: Sequence[str] | None = None) -> None:
    """Start this node's ranks, and exit with an error if one fails."""
    try:
        words, environment = translate(parse_args(args))
    except ConfigError as error:
        sys.exit(f"deepspeed: {error}")
    # A shell script between `zerograph run` and this command may have replaced PYTHONPATH.
    os.environ.update(run.environment(), **environment)
    os.execv(sys.executable, [sys.executable, "-m", "torch.distributed.run", *words])


def translate(arguments: argparse.Namespace) -> tuple[list[str], dict[str, str]]:
    """Return torchrun's arguments for this node, and the environment variables to add."""
    hosts = _chosen_hosts(arguments)
    node_rank = max(0, arguments.node_rank)
    if node_rank >= len(hosts):
        raise ConfigError(f"--node_rank is {node_rank}, and there are {len(hosts)} nodes.")
    slots = list(hosts.values())[node_rank]
    address = arguments.master_addr or ("127.0.0.1" if len(hosts) == 1 else next(iter(hosts)))
    options = [
        f"--nnodes={len(hosts)}",
        f"--nproc-per-node={len(slots)}",
        f"--master-addr={address}",
        f"--master-port={arguments.master_port}",
    ]
    if len(hosts) > 1 and not (arguments.no_ssh and arguments.node_rank >= 0):
        script = ["--module"] * arguments.module + [arguments.user_script, *arguments.user_args]
        line = shlex.join(["zerograph", "run", "torchrun", *options, "--node-rank=N", *script])
        raise ConfigError(
            "zerograph does not start ranks on other hosts. On each node, with its own N from 0, "
            f"add --no_ssh --node_rank N to this command, or run: {line}"
        )
    if arguments.enable_each_rank_log not in (None, "None"):
        options += [f"--log-dir={arguments.enable_each_rank_log}", "--redirects=3"]
    command = [] if arguments.no_python else [sys.executable, "-u", *["-m"] * arguments.module]
    command.append(arguments.user_script)
    # torchrun fills in this placeholder, and takes two dollar signs for one.
    command += ["--local_rank=${local_rank}"] * (not arguments.no_local_rank)
    command += [word.replace("$", "$$") for word in arguments.user_args]
    environment = {"LOCAL_SIZE": len(slots), "CROSS_RANK": node_rank, "CROSS_SIZE": len(hosts)}
    variables = {name: str(value) for name, value in environment.items()}
    if arguments.include or arguments.exclude:
        variables["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, slots))
    return [*options, f"--node-rank={node_rank}", "--no-python", *command], variables


def _chosen_hosts(arguments: argparse.Namespace) -> Hosts:
    include, exclude = _parse_filter(arguments.include), _parse_filter(arguments.exclude)
    has_counts = arguments.num_gpus > 0 or arguments.num_nodes > 0
    if bool(include) + bool(exclude) + has_counts > 1:
        raise ConfigError("Give only one of --include, --exclude, and --num_gpus or --num_nodes.")
    hosts = _available_hosts(arguments.hostfile)
    for name in (include | exclude).keys() - hosts.keys():
        raise ConfigError(f"There is no host '{name}', only {', '.join(hosts)}.")
    if include:
        return {name: slots or hosts[name] for name, slots in include.items()}
    for name, slots in exclude.items():
        hosts[name] = [slot for slot in hosts[name] if slots and slot not in slots]
    names = [name for name, slots in hosts.items() if slots]
    if len(names) < max(1, arguments.num_nodes):
        raise ConfigError(f"Only {len(names)} hosts are there to use. List more in --hostfile.")
    names = names[: arguments.num_nodes] if arguments.num_nodes > 0 else names
    if 0 < torch.cuda.device_count() < arguments.num_gpus:
        raise ConfigError(
            f"--num_gpus is {arguments.num_gpus}, and this node shows {torch.cuda.device_count()}."
        )
    return {name: list(range(arguments.num_gpus)) or hosts[name] for name in names}


def _available_hosts(path: Path) -> Hosts:
    # As in DeepSpeed, a hostfile that does not exist means this node alone.
    if not path.is_file():
        visible = re.findall(r"(?:^|,)\s*(\d+)", os.environ.get("CUDA_VISIBLE_DEVICES", ""))
        return {"localhost": list(map(int, visible)) or list(range(torch.cuda.device_count() or 1))}
    hosts = {}
    for number, line in enumerate(path.read_text("utf-8-sig", "replace").splitlines(), 1):
        if not (text := line.partition("#")[0].strip()):
            continue
        if not (match := re.fullmatch(r"(\S+)\s+slots\s*=\s*(\d+)", text)):
            raise ConfigError(f"{path}, line {number}: write it as 'HOST slots=NUMBER'.")
        hosts[match[1]] = list(range(int(match[2])))
    return hosts


def _parse_filter(text: str) -> Hosts:
    """Read `node1@node2:0,2`. A host without slots stands for all of its own."""
    hosts = {}
    for entry in filter(None, text.split("@")):
        if not (match := re.fullmatch(r"([^:]+)(?::(\d+(?:,\d+)*))?", entry.replace(" ", ""))):
            raise ConfigError(f"'{entry}' is no HOST or HOST:SLOT,SLOT, such as localhost:0,1.")
        hosts[match[1]] = sorted({int(slot) for slot in (match[2] or "").split(",") if slot})
    return hosts
