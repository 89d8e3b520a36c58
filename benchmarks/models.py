"""The unchanged models on which `capture` and the compile back end are timed."""

import torch

BRANCHING = ("googlenet", "inception_v3", "nasnet")
MODELS = (*BRANCHING, "resnet50", "bert")


def build(name: str, device: str, batch: int = 1) -> tuple[torch.nn.Module, torch.Tensor]:
    """Returns a model with random weights and no dropout, in evaluation mode, and an input."""
    torch.manual_seed(0)
    model: torch.nn.Module
    if name == "bert":
        from transformers import BertConfig, BertModel

        config = BertConfig(hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
        with torch.device(device):
            return BertModel(config).eval(), torch.randint(30000, (batch, 128))
    if name == "small":  # Its kernels take microseconds, so it shows what each launch costs.
        layers = [each for _ in range(8) for each in (torch.nn.Linear(64, 64), torch.nn.ReLU())]
        return torch.nn.Sequential(*layers).to(device), torch.randn(batch, 64, device=device)
    if name == "nasnet":
        import timm

        model, side = timm.create_model("nasnetalarge"), 331
    else:
        from torchvision.models import get_model

        plain = {"aux_logits": False, "init_weights": False, "dropout": 0.0}
        model = get_model(name, **(plain if name in BRANCHING else {}))
        side = 299 if name == "inception_v3" else 224
    return model.to(device).eval(), torch.randn(batch, 3, side, side, device=device)
