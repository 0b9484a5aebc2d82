"""`torch.cuda` for the device, and the counters that tests read."""

import ctypes
import types
from collections import Counter

import torch

from tests import hostcuda

GPU = torch.device("cuda", 0)
CAPACITY = 2**33
# Those of an H100, for Inductor's choices.
PROPERTIES = types.SimpleNamespace(
    name="host memory",
    gcnArchName="host memory",
    uuid="0",
    major=9,
    minor=0,
    total_memory=CAPACITY,
    multi_processor_count=132,
    regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    warp_size=32,
    L2_cache_size=2**25,
    shared_memory_per_block_optin=232448,
)


def _call(name, result=ctypes.c_int64):
    function = getattr(hostcuda.library, name)
    function.restype = result
    return function()


def host_waits():
    """How often the host has waited for the device."""
    return _call("count_host_waits")


def take_launches():
    """How often each operator has run since the last call."""
    lines = _call("take_launches", ctypes.c_char_p).decode().splitlines()
    return Counter({name: int(count) for name, count in map(str.split, lines)})


def take_races():
    """A description of each race since the last call."""
    return _call("take_races", ctypes.c_char_p).decode().splitlines()


def assert_no_race():
    races = take_races()
    assert not races, "\n".join([f"{len(races)} races:", *dict.fromkeys(races)])


class Stream(torch.Stream):
    def __new__(cls, device=None, priority=0, **identity):
        return torch.Stream(**identity) if identity else torch.Stream(GPU)


class Event(torch.Event):
    def __new__(cls, **options):
        return torch.Event(GPU)


def current_stream(device=None):
    return torch.Stream(stream_id=_call("get_stream"), device_index=0, device_type=1)


def set_stream(stream):
    hostcuda.library.set_stream(ctypes.c_int64(stream.stream_id))


class StreamContext:
    def __init__(self, stream):
        self.stream = stream

    def __enter__(self):
        self.before = current_stream()
        set_stream(self.stream or self.before)

    def __exit__(self, *error):
        set_stream(self.before)


def _returning(value):
    # Dynamo tells torch's functions apart by their identity, so each needs an object of its own.
    return lambda *args, **kwargs: value


def _new_storage(cls, *args, device=None, **kwargs):
    """The CPU build's constructor of storages knows no cuda."""
    if device is None:
        return torch._C.StorageBase.__new__(cls, *args, **kwargs)
    if torch.device(device).type != "cuda":
        return torch._C.StorageBase.__new__(cls, *args, device=device, **kwargs)
    return torch.empty(args[0] if args else 0, dtype=torch.uint8, device=device).untyped_storage()


def install():
    constants = {
        **dict.fromkeys(["_lazy_init", "init", "set_device", "empty_cache", "_sleep"]),
        **dict.fromkeys(["manual_seed", "manual_seed_all"]),
        **dict.fromkeys(["current_device", "_exchange_device", "_maybe_exchange_device"], 0),
        **dict.fromkeys(["is_available", "is_initialized", "is_bf16_supported"], True),
        "device_count": 1,
        "is_current_stream_capturing": False,
        "get_device_properties": PROPERTIES,
        "get_device_capability": (PROPERTIES.major, PROPERTIES.minor),
        "get_device_name": PROPERTIES.name,
    }
    vars(torch.cuda).update(
        {name: _returning(value) for name, value in constants.items()},
        _initialized=True,
        Stream=Stream,
        Event=Event,
        current_stream=current_stream,
        set_stream=set_stream,
        stream=lambda stream: StreamContext(stream),
        synchronize=lambda device=None: torch.accelerator.synchronize(),
        # The device draws from the CPU's generator.
        default_generators=(torch.default_generator,),
        get_rng_state=lambda device=None: torch.get_rng_state(),
        set_rng_state=lambda state, device=None: torch.set_rng_state(state),
        memory_allocated=lambda device=None: _call("live_bytes"),
        memory_reserved=lambda device=None: _call("live_bytes"),
        max_memory_allocated=lambda device=None: _call("peak_bytes"),
        max_memory_reserved=lambda device=None: _call("peak_bytes"),
        reset_peak_memory_stats=lambda device=None: _call("reset_peak", None),
        mem_get_info=lambda device=None: (CAPACITY - _call("live_bytes"), CAPACITY),
    )
    torch.UntypedStorage.__new__ = staticmethod(_new_storage)
