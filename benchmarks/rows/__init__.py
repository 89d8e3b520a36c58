"""The benchmarks. Each is a function that takes the settings and yields figures as it has them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Row:
    function: str  # named, not imported: each row runs in a process of its own
    about: str
    rounds: int
    seconds: float  # no round starts that is expected to end after this
    needs_paddle: bool = False  # It then runs in Paddle's environment.


def _row(function: str, about: str, rounds: int, seconds: float) -> Row:
    return Row(f"{__name__}.{function}", about, rounds, seconds, function.startswith("paddle"))


HOST = {
    "lost": _row("lost:one_thread", "training time lost, one compute thread", 20, 340),
    "lost-busy": _row("lost:every_core", "training time lost, every core computing", 20, 180),
    "trainer": _row("trainer:measure", "time lost by the Trainer, beside the stock one", 12, 110),
    "trl": _row("trainer:sft", "time lost by TRL's SFT, beside its stock saves", 12, 110),
    "call": _row("call:measure", "time inside save", 15, 60),
    "durable": _row("durable:measure", "from save to durable, beside the raw disk", 7, 45),
    "incremental": _row("incremental:on_disk", "LoRA saves, beside full ones", 25, 40),
    "incremental-s3": _row("incremental:on_store", "the same on MinIO", 5, 45),
    "restore": _row("restore:on_host", "restore in a new process, beside dcp.load", 5, 110),
    "read-once": _row("read_once:measure", "ranks restoring together, beside each alone", 9, 40),
    "open": _row("opening:measure", "hr.open, beside torch.load, dcp.load and safetensors", 7, 45),
    "s3-lost": _row("object_store:lost", "time lost on MinIO, beside DCP's connectors", 10, 130),
    "s3-durable": _row("object_store:durable", "a save to MinIO, beside obstore and DCP", 5, 120),
    "s3-restore": _row("object_store:restore", "a restore from MinIO, beside the same", 5, 90),
    "local-tier": _row("local_tier:measure", "MinIO, with and without a local tier", 5, 80),
    "memory": _row("memory:measure", "extra memory, with and without a budget", 3, 60),
    "device-calls": _row("device_calls:measure", "host time of GPU calls, with no GPU", 9, 20),
    "offload": _row("gpu_memory:on_host", "a step on the host under both offloads", 21, 20),
    "offload-step": _row("offloaded_step:measure", "host time of an offloaded step", 21, 15),
    "all-reduce": _row("all_reduce:measure", "all-reduce from C++, beside Open MPI", 15, 60),
    "collectives": _row("collectives:measure", "torch.distributed, beside Gloo", 15, 60),
    "host-time": _row("host_time:measure", "the host's time in collectives on a device", 25, 15),
    "reshard": _row("reshard:measure", "copy_to, beside DTensor.redistribute on Gloo", 15, 40),
    "planning": _row("planning:measure", "one rank's plans for 4,096 ranks", 5, 20),
    "sync": _row("synchronisation:measure", "time added to a BERT step, beside DDP", 30, 100),
    "fsdp-lost": _row("sharded:lost", "training time lost by FSDP2 on two ranks", 20, 130),
    "fsdp-restore": _row("sharded:restore", "restore of FSDP2, beside dcp.load", 7, 90),
    "accelerate": _row("accelerate_loop:measure", "time lost by FSDP2 under Accelerate", 12, 130),
    "commit": _row("commit:measure", "a commit of up to 4,096 ranks, simulated", 3, 90),
    "replay": _row("replay:measure", "a graph of 1,000 nodes, beside Taskflow and oneTBB", 15, 70),
    "capture": _row("capture:on_host", "capture and the back end, beside plain PyTorch", 15, 120),
}

GPU = {
    "gpu-graph": _row("gpu_graph:measure", "GoogLeNet at batch 1, beside a CUDA graph", 15, 30),
    "gpu-capture": _row("capture:with_capture", "five models, beside a one-stream graph", 7, 75),
    "gpu-compile": _row("capture:with_back_end", "five models, beside reduce-overhead", 7, 150),
    "gpu-offload": _row("gpu_offload:large", "large copies, beside bare pinned ones", 15, 15),
    "gpu-urgent": _row("gpu_offload:urgent", ".item() during a long offload", 15, 10),
    "gpu-small": _row("gpu_offload:small", "1,000 small tensors, beside a loop of .to", 30, 10),
    "gpu-concat": _row("gpu_concat:measure", "concat and split, beside copy_ and cat", 7, 25),
    "gpu-memory": _row("gpu_memory:measure", "offload of activations and optimizer state", 3, 38),
    "gpu-incremental": _row("incremental:on_gpu", "LoRA saves, beside full ones", 5, 30),
    "gpu-restore": _row("restore:on_gpu", "restore to the GPU, beside dcp.load", 3, 45),
    # Last, since it takes fewer saves when time is short.
    "gpu-train": _row("gpu_train:measure", "training time lost by a 1B model", 4, 220),
}

PADDLE = {
    "paddle-lost": _row("paddle_lost:measure", "training time lost, beside paddle.save", 10, 240),
    "paddle-sync": _row("paddle_sync:measure", "a step, beside paddle.DataParallel", 20, 60),
}


def _wide(module: str, about: str, seconds: float) -> Row:
    return Row(f"benchmarks.wide.{module}:measure", about, 9, seconds, module.startswith("paddle"))


WIDE = {
    "wide-copies": _wide("copies", "copy, offload, concat and split", 20),
    "wide-states": _wide("states", "save, load and restore", 50),
    "wide-storages": _wide("storages", "incremental saves, a local tier and MinIO", 60),
    "wide-programs": _wide("programs", "programs and traces", 10),
    "wide-captures": _wide("steps.captures", "capture and the compile back end", 120),
    "wide-offloads": _wide("steps.offloads", "both offloads, on the host", 10),
    "wide-training": _wide("training", "training time lost, in less usual jobs", 40),
    "wide-growth": _wide("growth", "200,000 tensors and 2,000 kept steps", 30),
    "wide-ranks": _wide("ranks", "collectives, DataParallel and DTensors", 25),
    "wide-trainers": _wide("trainers", "the Hugging Face and Lightning trainers", 30),
    "wide-command": _wide("command", "the command, and the import", 20),
    "wide-cpp": _wide("cpp", "copies and checkpoints from C++", 10),
    "wide-paddle": _wide("paddle_alone", "Paddle's copies, states and programs", 35),
    "wide-paddle-ranks": _wide("paddle_ranks", "Paddle's collectives and DataParallel", 10),
    "wide-gpu": _wide("on_gpu", "the host's time in small calls on a GPU", 15),
}

ROWS = HOST | PADDLE | GPU | WIDE
