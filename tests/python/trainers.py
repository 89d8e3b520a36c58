"""What the tests of both trainers need."""

import multiprocessing
from unittest import mock

import launch
import torch


def launch_forks(job, size, folder, **options):
    """A trainer takes seconds to import, so the ranks are forks of this process, which has it."""
    # But autograd cannot be forked once it has threads for devices.
    context = launch.CONTEXT if torch.cuda.is_available() else multiprocessing.get_context("fork")
    with mock.patch.object(launch, "CONTEXT", context):
        launch.launch(f"{job.__module__}:{job.__name__}", size, folder, **options)
