"""A copy engine for a host that is apart from the device, for machines where they are one."""

from collections import deque

import torch

from zerograph.offload.copy_engine import CopyEngine


class LateCopyEngine(CopyEngine):
    """Does nothing before its wait, and turns what it has moved, and new buffers, to NaN.

    So a missing wait reads garbage, and so does a use of a source that was given up.
    """

    separate = True

    def pinned(self, nbytes):
        return super().pinned(nbytes).fill_(0xFF)

    def new_worker(self):
        queue = deque()

        def start(work):
            outcome = []
            queue.append((work, outcome))

            def wait():
                while not outcome:
                    due, result = queue.popleft()
                    try:
                        result.append(due())
                    except Exception as error:
                        result.append(error)
                if outcome[0] is not None:
                    raise outcome[0]

            return wait

        return start

    def cross(self, target, source, *, spent):
        _poison(target)

        def wait():
            target.copy_(source)
            if spent:
                _poison(source)

        return wait


class ThreadedCopyEngine(CopyEngine):
    """Copies on real threads."""

    separate = True


def _poison(tensor):
    tensor.view(torch.uint8).fill_(0xFF)
