"""torch's private functions, so that a new torch release breaks one folder.

Nothing here patches torch.
"""

from torch.utils._pytree import (  # noqa: F401
    tree_any_only,
    tree_flatten,
    tree_leaves,
    tree_map_only,
    tree_unflatten,
)

from zerograph._torch.allocator import *  # noqa: F403
from zerograph._torch.autograd import *  # noqa: F403
from zerograph._torch.clock import *  # noqa: F403
from zerograph._torch.compiler import *  # noqa: F403
from zerograph._torch.distributed import *  # noqa: F403
from zerograph._torch.dtensors import *  # noqa: F403
from zerograph._torch.dynamo import *  # noqa: F403
from zerograph._torch.modules import *  # noqa: F403
from zerograph._torch.optimizers import *  # noqa: F403
from zerograph._torch.tensors import *  # noqa: F403
