"""A small GPT-2 with its optimizer and scheduler, for the tests of other tools' checkpoints."""

import torch
from torch.distributed.fsdp import fully_shard

SMALL = {"n_layer": 2, "n_embd": 16, "n_head": 2, "vocab_size": 50, "n_positions": 8}
NO_DROPOUT = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}


def gpt2(seed):
    from transformers import GPT2Config, GPT2LMHeadModel  # Each rank takes seconds to import it.

    torch.manual_seed(seed)
    return GPT2LMHeadModel(GPT2Config(**SMALL, **NO_DROPOUT, bos_token_id=0, eos_token_id=0))


class GptJob:
    def __init__(self, seed, sharded=False):
        self.model = gpt2(seed)
        if sharded:
            for part in (*self.model.transformer.h, self.model):
                fully_shard(part)
        matrices, rest = ([p for p in self.model.parameters() if p.ndim == n] for n in (2, 1))
        groups = [{"params": matrices}, {"params": rest, "weight_decay": 0}]
        self.optim = torch.optim.AdamW(groups, lr=0.01 * (1 + seed))
        # Its milestones are the keys of a Counter, which DCP turns into text.
        self.scheduler = torch.optim.lr_scheduler.MultiStepLR(self.optim, [3])
        self.state = {"model": self.model, "optim": self.optim, "scheduler": self.scheduler}

    def train(self, steps=2):
        for _ in range(steps):
            numbers = torch.Generator().manual_seed(self.scheduler.last_epoch)
            tokens = torch.randint(self.model.config.vocab_size, (2, 8), generator=numbers)
            self.model(tokens, labels=tokens).loss.backward()
            self.optim.step()
            self.optim.zero_grad()
            self.scheduler.step()
        return self

    def state_dicts(self):
        return {name: each.state_dict() for name, each in self.state.items()}

    def weights(self):
        named = self.model.state_dict().items()
        return {k: v.full_tensor() if hasattr(v, "full_tensor") else v.clone() for k, v in named}
