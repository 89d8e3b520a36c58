"""The compile back end on the code that Inductor generates for a GPU, which is run on the host."""

import pytest


@pytest.mark.usefixtures("_slow_streams")
def test_each_kind_of_code_for_a_gpu_is_recorded_with_its_writes_or_refused(script):
    script("import triton_jobs; triton_jobs.main()", TRITON_INTERPRET="1")
