import pytest
import torch
from support import assert_same, network

import headrace as hr

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore")]


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_the_hugging_face_trainer_resumes_exactly(run, precision):
    transformers = pytest.importorskip("transformers")

    def trained(folder, resume=None):
        torch.manual_seed(0)
        config = transformers.GPT2Config(n_layer=1, n_embd=64, n_head=2, vocab_size=64)
        config._attn_implementation = "eager"  # the others' gradients vary from run to run
        samples = [{"input_ids": row, "labels": row} for row in torch.randint(64, (32, 8))]
        arguments = transformers.TrainingArguments(
            folder, max_steps=6, save_steps=2, report_to="none", **{precision: True}
        )
        trainer = hr.transformers.Trainer(
            transformers.GPT2LMHeadModel(config), arguments, train_dataset=samples
        )
        trainer.train(resume)
        assert trainer.model.device.type == "cuda"
        return dict(trainer.model.state_dict())

    unbroken = trained(run / "unbroken")
    assert_same(trained(run / "resumed", str(run / "unbroken/checkpoint-2")), unbroken)
    opened = transformers.AutoModelForCausalLM.from_pretrained(run / "unbroken/checkpoint-6")
    assert_same(dict(opened.state_dict()), unbroken)


@pytest.mark.parametrize("snapshot", ["auto", "fenced"])
def test_lightning_resumes_exactly(run, snapshot):
    lightning = pytest.importorskip("lightning")

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = network()[:2]

        def training_step(self, batch):
            return self.layers(batch).sub(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    def trained(folder, epochs):
        torch.manual_seed(0)
        model, batches = Model(), torch.utils.data.DataLoader(torch.randn(16, 256), 8)
        checkpoints = hr.lightning.ModelCheckpoint(folder, save_last=True, snapshot=snapshot)
        lightning.Trainer(
            accelerator="cuda",
            devices=1,
            precision="16-mixed",
            max_epochs=epochs,
            logger=False,
            callbacks=[checkpoints],
        ).fit(model, batches, ckpt_path="last")
        return dict(model.state_dict())

    trained(run / "resumed", 2)
    assert_same(trained(run / "resumed", 4), trained(run / "unbroken", 4))


def test_the_hugging_face_trainer_under_fsdp2(tmp_path):
    """NCCL takes one rank for each device, so the two ranks that share it use Gloo."""
    pytest.importorskip("peft")
    from trainers import launch_forks
    from transformers_fsdp_jobs import resized_job, sharded_job

    launch_forks(sharded_job, 1, tmp_path, backend="nccl", device="cuda")
    launch_forks(resized_job, 2, tmp_path, backend="gloo", device="cuda")
