"""A scheduler's signal, beside Paddle's crash reporter and its loader's workers."""

import os
import signal
import subprocess
import sys

JOB = """
import os, sys, time
import numpy as np
import paddle
import headrace as hr

class Numbers(paddle.io.Dataset):
    def __len__(self): return 40
    def __getitem__(self, index): return np.array([index])

batches = iter(paddle.io.DataLoader(Numbers(), num_workers=2))
taken = [next(batches)]
with hr.Checkpointer(sys.argv[1]) as ckpt:
    ckpt.stopping()
    print("ready", flush=True)
    while not ckpt.stopping():
        time.sleep(0.01)
    time.sleep(0.3)
    taken += batches
print(len(taken))
"""


def test_the_job_and_its_workers_outlive_sigterm_to_their_group(tmp_path):
    command = [sys.executable, "-c", JOB, tmp_path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, process_group=0) as process:
        assert process.stdout.readline() == "ready\n"
        os.killpg(process.pid, signal.SIGTERM)
        assert process.stdout.read() == "40\n"
    assert process.returncode == 0
