"""What a test body sees of its ranks: a way to compile, and the one-process oracle."""

import contextlib
import copy
import dataclasses
from unittest import mock

import torch

import zerograph
from tests.models import Stack
from tests.tiers import LateCopyEngine
from zerograph import _torch
from zerograph.capture.modules import module_state_of
from zerograph.comm.transports import Pairwise
from zerograph.offload import copy_engine as copy_engines
from zerograph.sharding import layout

# A rank's process sets this as it starts.
DEVICE = torch.device("cpu")
# torch 2.11 gives the ops of its C++ code to `DTensor`, and never to a subclass.
DISPATCHES_TO_SUBCLASSES = torch.__version__ >= "2.12"
# For models of which Dynamo captures only some weights' reads, or none.
PARTLY, REFUSED = "partly", "refused"


def runtime_of(model):
    return module_state_of(model).zero_state.runtime


class Late(Pairwise):
    """Shows no byte until the wait, and wants what it sends unchanged until then.

    So a missing wait reads garbage, and an early reuse fails.
    """

    def _exchange(self, works, out, into, peer, tag):
        sent, received = out.clone(), torch.empty_like(into)
        super()._exchange(works, sent, received, peer, tag)
        works.append(_Arrival(out, sent, into, received))


class _Arrival:
    def __init__(self, *tensors):
        # The last wait may come from the garbage collector, in the middle of a trace.
        self.arrays = [tensor.data.view(torch.uint8).numpy() for tensor in tensors]

    def wait(self, timeout):
        (out, sent, into, received), self.arrays = self.arrays, None
        assert (out == sent).all(), "changed under way"
        into[...] = received


def _poison(pool):
    for storage in filter(_torch.is_unreferenced, pool.storages):
        storage.fill_(0xFF)


def use_transport(model, kind):
    communicator = runtime_of(model).communicator
    communicator.transport = kind(communicator.group)
    communicator.traits = dataclasses.replace(kind.traits, dtype=communicator.traits.dtype)
    for mesh_dim, (lease, _) in communicator._leased.items():
        communicator._leased[mesh_dim] = lease, kind(lease.group)


def make_hostile(model):
    """Delay all transfers, turn idle buffers to NaN, and record the widest window."""
    runtime = runtime_of(model)
    gatherer = runtime.gatherer
    use_transport(model, Late)
    runtime.widest = runtime.most_buffers = 0
    start, release = gatherer.start, gatherer.release

    def counting_start(unit, algorithm):
        start(unit, algorithm)
        released_later = [u for u in gatherer.held if u not in runtime.plan.resident]
        runtime.widest = max(runtime.widest, len(released_later))
        runtime.most_buffers = max(runtime.most_buffers, len(gatherer.pool.storages))

    def poisoning_release(unit):
        release(unit)
        _poison(gatherer.pool)
        _poison(runtime.reducer.pool)

    gatherer.start, gatherer.release = counting_start, poisoning_release


def capture(enabled):
    """Without capture, all of a model runs as the code that Dynamo gives up on does."""
    return contextlib.nullcontext() if enabled else torch.compiler.set_stance("force_eager")


def on_dimension_0():
    """Shard every parameter on dimension 0, where its collectives need no buffer of their own."""
    return mock.patch.object(layout, "choose_shard_dim", lambda *_, **__: 0)


class World:
    def __init__(self, group):
        self.group, self.rank, self.size = group, group.rank(), group.size()
        self.device = DEVICE

    def compile(self, model, hostile=True, copy_engine=None, single_messages=False, **settings):
        # On cuda, the real transport and streams are the subject.
        hostile = hostile and self.device.type == "cpu"
        settings = {"backend": "eager", "persistence_threshold": 0, **settings}
        chosen = copy_engine or (LateCopyEngine if hostile else copy_engines.choose_copy_engine)
        # The tests' tiny units travel as real ones do, unless `single_messages` is set.
        most = layout.SINGLE_MESSAGE_BYTES if single_messages else 0
        with (
            mock.patch.object(copy_engines, "choose_copy_engine", chosen),
            mock.patch.object(layout, "SINGLE_MESSAGE_BYTES", most),
        ):
            zerograph.compile(model, zerograph.Config(**settings), process_group=self.group)
        if hostile:
            make_hostile(model)
        return model

    def own(self, loss_of):
        """This rank's loss."""
        return loss_of(self.rank)

    def mean(self, loss_of):
        """The loss of one process that sees every rank's data."""
        return sum(loss_of(rank) for rank in range(self.size)) / self.size

    def check(self, model, train, captured=True, window=2, tolerance=1e-5, **settings):
        """Run `train(model, over_ranks)` sharded and in one process, and compare the results.

        `captured` is true if every weight must be read inside a graph, and false to turn capture
        off. With `PARTLY` and `REFUSED` it is on, and Dynamo must give up on some or all.
        """
        reference = copy.deepcopy(model).to(self.device)
        before = copy.deepcopy(model.state_dict())
        expected = train(reference, self.mean)
        self.compile(model, **settings)
        with capture(captured):
            observed = train(model, self.own)

        close = {"atol": tolerance, "rtol": tolerance}
        torch.testing.assert_close(observed, expected, **close)
        weights = zerograph.full_state_dict(model)
        assert list(weights) == list(before)
        trained = {name: p.detach().cpu() for name, p in reference.named_parameters()}
        torch.testing.assert_close({name: weights[name] for name in trained}, trained, **close)
        moved = max((p - before[n].cpu()).abs().max() for n, p in trained.items() if p.numel())
        assert moved > 10 * tolerance, "the training is too weak to tell right from wrong"

        runtime = runtime_of(model)
        assert getattr(runtime, "widest", 0) <= window
        assert runtime.gatherer.held.keys() <= runtime.plan.resident
        explanation = zerograph.explain(model)
        found = bool(explanation.graphs), bool(explanation.read_eagerly)
        assert found == (captured in (True, PARTLY), captured is not True), explanation.summary()
        return model

    def check_two_models(self, order, captured):
        """Train two stacks, which a rank chains as `order(step, rank)` says."""
        references = Stack(), Stack()
        models = [self.compile(copy.deepcopy(m), stage=3 - i) for i, m in enumerate(references)]
        for pair, over_ranks in ((references, self.mean), (models, self.own)):
            optimizer = torch.optim.SGD([*pair[0].parameters(), *pair[1].parameters()], lr=0.02)
            for step in range(3):

                def loss(rank, pair=pair, step=step):
                    x = data(step, rank)
                    for index in order(step, rank):
                        x = pair[index](x)
                    return x.square().mean()

                with capture(captured):
                    over_ranks(loss).backward()
                optimizer.step()
                optimizer.zero_grad()
        for model, reference in zip(models, references, strict=True):
            torch.testing.assert_close(zerograph.full_state_dict(model), reference.state_dict())


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def data(*key, shape=(3, 6)):
    """A batch that depends on the key alone."""
    generator = torch.Generator().manual_seed(hash(key) % 2**31)
    return torch.randn(shape, generator=generator).to(DEVICE)


def loss_of(model, *key):
    return model(data(*key)).square().mean()


def plain_loop(loss=loss_of, steps=3, lr=0.1):
    """SGD, which unlike Adam shows a wrongly scaled gradient. It also notes who has none."""

    def train(model, over_ranks):
        optimizer = torch.optim.SGD(model.parameters(), lr=lr, weight_decay=0.01)
        without_gradient = []
        for step in range(steps):
            over_ranks(lambda rank, step=step: loss(model, step, rank)).backward()
            without_gradient.append([p.grad is None for p in model.parameters()])
            optimizer.step()
            optimizer.zero_grad()
        return without_gradient

    return train


def by_layer_loop(loss=loss_of, steps=3, micro_steps=3, lr=0.02):
    """SGD after `zerograph.accumulate`, with the loss scale where there is one."""

    def train(model, over_ranks):
        is_sharded = module_state_of(model) is not None
        optimizer = torch.optim.SGD(model.parameters(), lr=lr)
        optimizer = zerograph.Optimizer(model, optimizer) if is_sharded else optimizer

        def loss_fn(key):
            return over_ranks(lambda rank: loss(model, *key, rank)) / micro_steps

        for step in range(steps):
            keys = [(step, micro) for micro in range(micro_steps)]
            if is_sharded:
                zerograph.accumulate(model, lambda key: optimizer.scale(loss_fn(key)), keys)
                assert zerograph.explain(model).job.group_size == micro_steps
            else:
                sum(map(loss_fn, keys)).backward()
            optimizer.step()
            optimizer.zero_grad()

    return train


def postponing(model, block):
    """`no_sync`, `coalesce` or `plain`. The oracle has nothing to postpone."""
    if module_state_of(model) is None or block == "plain":
        return contextlib.nullcontext()
    return model.no_sync() if block == "no_sync" else zerograph.coalesce_grad_reduction(model)


def micro_loop(
    block,
    loss=loss_of,
    steps=3,
    micro_steps=3,
    lr=0.02,
    clip=None,
):
    """SGD on accumulated gradients. Under `no_sync`, the last micro-step is outside the block."""

    def train(model, over_ranks):
        optimizer = torch.optim.SGD(model.parameters(), lr=lr)
        inside, norms = micro_steps - (block == "no_sync"), []

        def backward(*key):
            (over_ranks(lambda rank: loss(model, *key, rank)) / micro_steps).backward()

        for step in range(steps):
            with postponing(model, block):
                for micro in range(inside):
                    backward(step, micro)
            for micro in range(inside, micro_steps):
                backward(step, micro)
            if clip:
                norms.append(whole(torch.nn.utils.clip_grad_norm_(model.parameters(), clip)))
                assert norms[-1] > clip
            optimizer.step()
            optimizer.zero_grad()
        return norms

    return train
