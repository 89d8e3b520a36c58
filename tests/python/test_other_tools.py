"""A step with a config.json, as Transformers and loaders that search for safetensors see it."""

import pytest
import torch
import torch.distributed as dist
import transformers
from commands import exported
from torch.distributed.fsdp import fully_shard
from trainers import launch_forks

import headrace as hr

INDEX = "model.safetensors.index.json"


def tied_model():
    """Its larger weights are spread over the ranks' files."""
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        n_layer=1, n_embd=96, n_head=2, vocab_size=256, bos_token_id=0, eos_token_id=0
    )
    return transformers.GPT2LMHeadModel(config)


def save_steps(_rank, _size, folder, wrap=True, shard=False):
    model = tied_model()
    files = {"config.json": model.config.to_json_string()}
    if shard:
        fully_shard(model)
    elif wrap:
        model = torch.nn.parallel.DistributedDataParallel(model)
    optim = torch.optim.AdamW(model.parameters(), lr=0.0)
    for each in model.parameters():
        each.grad = torch.ones_like(each)
    optim.step()
    state = {"optim": optim, "model": model if shard else torch.compile(model, backend="eager")}
    with hr.Checkpointer(folder / "run", keep=1) as ckpt:
        for step in (1, 2):
            ckpt.save(step, state, files=files)
    if dist.is_initialized():
        dist.barrier()


@pytest.mark.parametrize("size", [1, 3])
def test_replicated_weights_open_from_any_number_of_ranks(tmp_path, run, cli, size):
    if size == 1:
        save_steps(0, 1, tmp_path, wrap=False)
    else:
        launch_forks(save_steps, size, tmp_path)
    step, wanted = run / "step-2", tied_model().state_dict()
    assert (len(list(step.glob("model*.safetensors"))) > 1) == (size > 1)
    opened, found = transformers.AutoModelForCausalLM.from_pretrained(
        step, output_loading_info=True
    )
    assert not any(found.values())
    torch.testing.assert_close(opened.state_dict(), wanted, rtol=0, atol=0)
    assert opened.lm_head.weight is opened.transformer.wte.weight

    del wanted["lm_head.weight"]
    torch.testing.assert_close(exported(step), dict(wanted), rtol=0, atol=0)
    # The index is one of the checkpoint's own files, so it is deleted and verified with them.
    assert not (run / "step-1").exists()
    (step / INDEX).write_text((step / INDEX).read_text().replace("model", "optim"))
    assert INDEX in cli("verify", run, status=1)


def test_sharded_weights_get_no_index(tmp_path, run):
    launch_forks(save_steps, 2, tmp_path, shard=True)
    assert not (run / "step-2" / INDEX).exists()


def test_an_attached_index_is_kept_and_other_saves_get_none(ckpt):
    state = {"model": {"w": torch.ones(1)}}
    assert not (ckpt.save(1, state).result() / INDEX).exists()
    folder = ckpt.save(2, state, files={"config.json": "{}", INDEX: "mine"}).result()
    assert (folder / INDEX).read_text() == "mine"
