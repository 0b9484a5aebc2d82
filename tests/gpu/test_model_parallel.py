"""Tensor parallelism beside ZeRO, with NCCL and streams."""

from tests.parallel import test_tensor_parallel as on_cpus
from tests.ranks import on_ranks


@on_ranks(4)
def test_a_clipped_run_resumes_on_other_meshes_and_exports(world, tmp_path):
    on_cpus.test_a_clipped_run_resumes_on_other_meshes_and_exports.body(world, tmp_path, {})
