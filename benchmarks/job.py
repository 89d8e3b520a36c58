"""The training jobs that are saved. Their weights are random, which no saver can tell."""

from collections.abc import Iterator
from typing import Any, Self

import torch
import transformers
from transformers import GPT2Config, GPT2LMHeadModel, LlamaConfig, LlamaForCausalLM

transformers.logging.set_verbosity_error()


class Job:
    """A language model, fused AdamW, and one batch."""

    def __init__(self, model: torch.nn.Module, batch: torch.Tensor) -> None:
        self.model = model.train()
        self.batch = batch
        self.optim = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
        self.state: dict[str, Any] = {"model": self.model, "optim": self.optim}
        # On several ranks: a process group for the savers that need one.
        self.savers_group: Any = None

    @classmethod
    def gpt2(cls, *, tiny: bool) -> Self:
        """GPT-2 124M on the host: 1.49 GB with its optimizer."""
        model = GPT2LMHeadModel(GPT2Config(use_cache=False, **(_TINY if tiny else {})))
        return cls(model, torch.randint(model.config.vocab_size, (1, 128)))

    @classmethod
    def llama(cls, device: str, layers: int = 16, *, tiny: bool) -> Self:
        """With 16 layers: 1.0B parameters, 12 GB with the optimizer, and 8,192 tokens a step."""
        width, vocabulary, batch = (128, 4096, (1, 32)) if tiny else (2048, 32000, (8, 1024))
        config = LlamaConfig(
            hidden_size=width,
            intermediate_size=3 * width,
            num_hidden_layers=2 if tiny else layers,
            num_attention_heads=width // 128,
            vocab_size=vocabulary,
            use_cache=False,
        )
        with torch.device(device):
            return cls(LlamaForCausalLM(config), torch.randint(vocabulary, batch))

    @property
    def leads(self) -> bool:
        return self.savers_group is None or self.savers_group.rank() == 0

    def barrier(self) -> None:
        if self.savers_group is not None:
            torch.distributed.barrier()

    def backward(self) -> torch.Tensor:
        with torch.autocast(self.batch.device.type, torch.bfloat16, enabled=self.batch.is_cuda):
            loss: torch.Tensor = self.model(self.batch, labels=self.batch).loss
        loss.backward()
        return loss.detach()

    def update(self) -> None:
        self.optim.step()
        self.optim.zero_grad()

    def step(self) -> None:
        self.backward()
        self.update()

    def tensors(self) -> Iterator[torch.Tensor]:
        for parameter in self.model.parameters():
            state = (value for _, value in sorted(self.optim.state.get(parameter, {}).items()))
            yield from (
                getattr(each, "_local_tensor", each) for each in (parameter.detach(), *state)
            )

    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors())

    def fingerprint(self) -> list[int]:
        """A wrapping sum of each tensor's bits. It allocates nothing of any size."""
        return [int(tensor.view(torch.int32).sum(dtype=torch.int32)) for tensor in self.tensors()]


_TINY: dict[str, Any] = {"n_layer": 2, "n_embd": 128, "n_head": 2, "vocab_size": 4096}
