"""FSDP2 under the Trainer, on the host."""

import pytest
from trainers import launch_forks
from transformers_fsdp_jobs import check_alone, resized_job, sharded_job
from transformers_jobs import _cheap_collections  # noqa: F401 (a fixture)

pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out")


def test_fsdp2_resumes_on_two_ranks_on_three_and_unsharded(tmp_path):
    launch_forks(sharded_job, 2, tmp_path, backend="gloo")
    launch_forks(resized_job, 3, tmp_path, backend="gloo")
    check_alone(tmp_path)
