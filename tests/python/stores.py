"""What the tests on MinIO share. `objects` is the fixture of that name."""

import signal
from pathlib import Path

import torch
from support import assert_same

import headrace as hr


def state_of(step, size=1000):
    return {"model": {"w": torch.arange(size) + step}, "step": step}


def save(run, steps, **options):
    with hr.Checkpointer(run, **options) as ckpt:
        ckpt.restore(state_of(0))
        for step in steps:
            ckpt.save(step, state_of(step))


def resumed(run):
    state = state_of(-1)
    step = hr.Checkpointer(run).restore(state)
    assert_same(state, state_of(step))
    return step


def keys(objects):
    return sorted(each["path"] for each in objects.list().collect())


def folders(objects):
    return sorted({key.partition("/")[0] for key in keys(objects)} - {".headrace"})


def upload(source, objects):
    for file in filter(Path.is_file, source.rglob("*")):
        objects.put(str(file.relative_to(source)), file.read_bytes())


def kill_before_the_manifest(spawn, proxy, step):
    def choose(request):
        if request.method == "PUT" and request.path.endswith("manifest.json"):
            job.kill()
            return "lost request"
        return None

    proxy.choose = choose
    job = spawn(f"hr.Checkpointer(RUN).save({step}, {{'w': np.ones(3)}}).wait()")
    assert job.wait() == -signal.SIGKILL
    proxy.choose = lambda _: None
