"""`hr.open` on what torch.save, DCP, safetensors and the stock trainers write."""

import argparse
import collections
import dataclasses
import enum
import itertools
import json
import os
import pickle
import random
import re
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
import transformers
from commands import FIXTURES, exported, listed
from foreign_jobs import GptJob, gpt2
from fuzz_foreign import outcomes
from omegaconf import OmegaConf
from support import Job, assert_same, flip, network
from torch.distributed.checkpoint.filesystem import SerializationFormat
from torch.distributed.checkpoint.state_dict import get_state_dict

import headrace as hr

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")
FORMATS = pytest.mark.parametrize("is_zip", [True, False])


def saved(value, path, is_zip=True, **options):
    torch.save(value, path, _use_new_zipfile_serialization=is_zip, **options)
    return path


@FORMATS
def test_a_torch_save_resumes_as_it_does_with_torch_load(tmp_path, is_zip):
    path = saved(GptJob(0).train().state_dicts() | {"step": 2}, tmp_path / "job.pt", is_zip)
    ours, theirs = GptJob(1), GptJob(2)
    assert hr.open(path).restore(ours.state) == 2
    for name, each in theirs.state.items():
        each.load_state_dict(torch.load(path, weights_only=False)[name])
    assert_same(ours.train().weights(), theirs.train().weights())


@pytest.mark.parametrize(("is_zip", "protocol"), [(True, 2), (False, 2), (True, 5)])
def test_load_gives_what_torch_load_gives(tmp_path, is_zip, protocol):
    base = torch.randn(6, 5, 4)
    state = {
        "views": [
            base,
            base[1:, ::2],
            base.permute(2, 0, 1),
            base[0, 0].expand(3, 4),
            base[2, 2, 2],
        ],
        "windows": torch.arange(9).unfold(0, 3, 2),
        "dtypes": [base.to(kind) for kind in (torch.bfloat16, torch.bool, torch.complex64)],
        "others": [torch.empty(0, 3), torch.nn.Parameter(base + 1), torch.eye(3).to_sparse()],
        "numpy": [np.random.RandomState(0).get_state(), np.float32(2), np.array([["a", "bc"]])],
        "fortran": np.asfortranarray(base.numpy()),
        "containers": [{1, 2}, collections.Counter([3, 3]), collections.deque([1], 2), range(3)],
        "defaults": collections.defaultdict(int, {(1, "a"): 2}),
        "scalars": [b"", b"\xff", bytearray(b"a"), "é", 2**80, float("inf"), 1j, None, Path("a")],
        "torch": [torch.Size([2]), torch.half, torch.device("cpu")],
        7: True,
    }
    if is_zip:
        state["new dtype"] = base.to(torch.float8_e4m3fn)
    path = saved(state, tmp_path / "state.pt", is_zip, pickle_protocol=protocol)
    assert_same(hr.open(path).load(), state)


def test_views_of_one_large_storage_are_cast_and_checked(tmp_path):
    flat = torch.randn(12 << 20)
    path = saved({"a": flat[: 9 << 20].view(-1, 1024).T, "b": flat[-5:]}, tmp_path / "flat.pt")
    state = {"a": torch.empty(1024, 9 << 10).bfloat16(), "b": torch.empty(5)}
    hr.open(path).restore({"model": state}, cast=True)
    assert_same(state, {"a": flat[: 9 << 20].view(-1, 1024).T.bfloat16(), "b": flat[-5:]})
    flip(path, 40 << 20)  # No tensor has this byte, but their storage's checksum covers it.
    with pytest.raises(hr.DamageError, match="CRC-32"):
        hr.open(path).tensor("model", "b")


def test_wrappers_generators_and_whole_modules(tmp_path):
    model, fresh = network(4), network(4)
    wrapped = {f"module._orig_mod.{k}": v for k, v in model.state_dict().items()}
    generators = [torch.manual_seed(5).get_state(), random.Random(5).getstate()]
    path = saved({"net": wrapped, "rng": generators}, tmp_path / "a.pt")
    state = {"net": fresh, "rng": [torch.Generator(), random.Random()]}
    hr.open(path).restore(state)
    assert_same(fresh.state_dict(), model.state_dict())
    assert_same([state["rng"][0].get_state(), state["rng"][1].getstate()], generators)
    hr.open(saved(model, tmp_path / "b.pt")).restore({"model": (fresh := network(4))})
    assert_same(fresh.state_dict(), model.state_dict())
    with pytest.raises(
        hr.MismatchError, match="model is not in the checkpoint, which has net, rng"
    ):
        hr.open(path).restore({"model": fresh})


class Mode(enum.Enum):
    FAST = 1
    EXACT = 2


@dataclasses.dataclass
class Config:
    width: int
    mode: Mode


class Versioned(torch.nn.Linear):
    _version = 3

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        self.loaded_version = metadata.get("version")
        super()._load_from_state_dict(state, prefix, metadata, *rest)


def test_configs_and_the_versions_of_layers_come_back(tmp_path):
    configs = {"config": Config(3, Mode.EXACT), "args": argparse.Namespace(rate=0.1)}
    wrapped = torch.nn.DataParallel(Versioned(1, 1)).state_dict()
    opened = hr.open(saved(configs | {"model": wrapped}, tmp_path / "a.pt"))
    assert opened.load(only=configs) == configs
    config, layer = Config(0, Mode.FAST), Versioned(1, 1)
    opened.restore({"config": config, "model": layer})
    assert (config, layer.loaded_version) == (configs["config"], 3)


def test_a_hydra_config_and_a_leaf_tensor_come_back(tmp_path):
    plain = {"net": {"widths": [1, 2]}, "name": None}
    state = {"config": OmegaConf.create(plain), "leaf": torch.ones(2, requires_grad=True)}
    opened = hr.open(saved(state, tmp_path / "a.pt"))
    assert (opened.load()["config"], opened.load()["leaf"].requires_grad) == (plain, True)
    opened.restore(live := {"config": OmegaConf.create({"net": {"widths": [0]}, "name": "a"})})
    assert live["config"] == plain


@pytest.mark.parametrize("form", [lambda config: config, OmegaConf.to_container])
def test_interpolations_stay_so_and_call_no_new_resolver(tmp_path, form):
    texts = {"rate": 2, "floor": "${rate}", "home": "${oc.env:NO_SUCH_NAME,a}", "text": r"\${a}"}
    opened = hr.open(saved({"config": form(OmegaConf.create(texts))}, tmp_path / "a.pt"))
    opened.restore({"config": (live := OmegaConf.create(texts | {"rate": 1, "floor": 0}))})
    assert (live.floor, live.home, live.text) == (2, "a", "${a}")
    with pytest.raises(hr.MismatchError, match="may call a resolver"):
        opened.restore({"config": OmegaConf.create(texts | {"home": "b"})})


@dataclasses.dataclass(slots=True)
class Slotted:
    width: int


def test_a_dataclass_with_slots_comes_back(tmp_path):
    assert hr.open(saved({"c": Slotted(3)}, tmp_path / "a.pt")).load() == {"c": Slotted(3)}


def test_rename_sees_names_without_wrappers(tmp_path):
    model, fresh = network(4), network(4)
    kept = fresh[3].weight.clone()
    path = saved(torch.nn.DataParallel(model).state_dict(), tmp_path / "a.pt")
    hr.open(path).restore({"model": fresh}, rename=lambda n: None if n == "3.weight" else n)
    assert_same(dict(fresh.state_dict()), dict(model.state_dict()) | {"3.weight": kept})


def test_rename_skips_a_tensor_that_lacks_the_base_models_prefix(tmp_path):
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1, n_embd=4, n_head=1))
    path = saved(model.transformer.state_dict(), tmp_path / "a.pt")
    with torch.no_grad():
        model.transformer.wpe.weight.zero_()
    hr.open(path).restore({"model": model}, rename=lambda n: None if n == "wpe.weight" else n)
    assert not model.transformer.wpe.weight.any()


def trained(kind, parameters):
    optimizer = kind(parameters, lr=0.1)
    for each in optimizer.param_groups[0]["params"]:
        each.grad = each.detach().sin()
    optimizer.step()
    return optimizer


def test_optimizer_state_goes_to_no_other_parameter_or_algorithm(tmp_path):
    layers = torch.nn.ModuleDict({name: torch.nn.Linear(2, 2) for name in "abc"})
    state = {"model": layers, "optim": trained(torch.optim.Adam, layers.parameters())}
    opened = hr.open(saved({k: v.state_dict() for k, v in state.items()}, tmp_path / "a.pt"))
    with pytest.raises(hr.MismatchError, match="an optimizer with no momentum"):
        opened.restore({"model": layers, "optim": torch.optim.SGD(layers.parameters())})
    del layers["b"]
    fewer = torch.optim.Adam(layers.parameters())
    with pytest.warns(UserWarning, match="has 4 parameters, but was saved with 6"):
        opened.restore({"model": layers, "optim": fewer}, strict=False)
    assert not fewer.state


def test_a_low_bit_optimizer_resumes_from_torch_save(tmp_path):
    kind = pytest.importorskip("torchao.optim").AdamW8bit
    theirs, ours = (torch.nn.Linear(128, 64) for _ in range(2))
    with torch.compiler.set_stance("force_eager"):
        unbroken, resumed = trained(kind, theirs.parameters()), kind(ours.parameters())
        state = {"model": theirs.state_dict(), "optim": unbroken.state_dict()}
        hr.open(saved(state, tmp_path / "a.pt")).restore({"model": ours, "optim": resumed})
        for model, optimizer in (theirs, unbroken), (ours, resumed):
            model.weight.grad, model.bias.grad = model.weight.detach().cos(), None
            optimizer.step()
    assert type(resumed.state[ours.weight]["exp_avg"]) is not torch.Tensor
    assert_same(ours.state_dict(), theirs.state_dict())


def test_rng_takes_the_forms_that_other_tools_save(tmp_path):
    bare = torch.get_rng_state()
    stock = {
        "python": random.getstate(),
        "numpy": np.random.RandomState(1).get_state(),
        "cpu": bare,
    }
    forms = {"bare": bare, "stock": stock, "ours": hr.torch.Rng().state_dict()}
    opened, expected = hr.open(saved(forms | {"seed": 1}, tmp_path / "a.pt")), torch.rand(3)
    for name in forms:
        opened.restore({name: hr.torch.Rng()})
        assert_same(torch.rand(3), expected)
    with pytest.raises(hr.MismatchError, match="seed is an Rng, but was not saved as"):
        opened.restore({"seed": hr.torch.Rng()})


def test_a_pickle_runs_no_code(tmp_path):
    trace = tmp_path / "ran"
    opened = hr.open(saved({"step": 1, "extra": Calls(os.mkdir, str(trace))}, tmp_path / "a.pt"))
    assert opened.load()["extra"].name == "posix:mkdir"
    assert opened.restore({"step": 0}) == 1
    with pytest.raises(hr.MismatchError, match=r"extra was pickled as posix:mkdir"):
        opened.restore({"extra": None})
    (tmp_path / ".metadata").write_bytes(pickle.dumps(Calls(os.mkdir, str(trace))))
    with pytest.raises(hr.DamageError):
        hr.open(tmp_path)
    assert not trace.exists()


@pytest.mark.parametrize("form", SerializationFormat)
def test_dcp_keeps_positions_keys_and_empty_dicts(tmp_path, form):
    job = Job(network(4)).train()
    extra = {"seen": {5: torch.ones(2)}, "nothing": {}}
    state = {"model": job.model, "optim": job.optim, "extra": extra}
    dcp.save(state, storage_writer=dcp.FileSystemWriter(tmp_path, serialization_format=form))
    fresh, live = Job(network(4)), {"seen": {5: torch.zeros(2)}, "nothing": {}}
    hr.open(tmp_path).restore({"model": fresh.model, "optim": fresh.optim, "extra": live})
    assert_same((fresh.snapshot(), live), (job.snapshot(), extra))


def test_dcp_chunks_of_one_shape_have_their_own_strides_and_checksums(tmp_path):
    weights = {name: torch.randn(40, 40) for name in "abcd"}
    weights["b"] = weights["b"].T
    dcp.save(weights, checkpoint_id=tmp_path)
    assert_same(hr.open(tmp_path).load(), {"model": weights})
    data = tmp_path / "__0_0.distcp"
    flip(data, data.read_bytes().index(weights["d"].numpy().tobytes()))
    with pytest.raises(hr.DamageError, match="CRC-32"):
        hr.open(tmp_path).load()


def test_two_copies_of_a_tied_weight_have_to_be_equal(tmp_path):
    weight, tied = torch.randn(5), torch.zeros(5)
    hr.open(saved({"a": weight, "b": weight.clone()}, tmp_path / "a.pt")).restore(
        state := {"model": {"a": tied, "b": tied}}
    )
    assert_same(tied, weight)
    with pytest.raises(hr.MismatchError, match="saved with other values"):
        hr.open(saved({"a": weight, "b": -weight}, tmp_path / "b.pt")).restore(state)


@FORMATS
def test_a_cast_takes_elements_at_any_offset(tmp_path, is_zip):
    weights = {"flag": torch.ones(1).bool(), "a": torch.randn(400_000), "b": torch.randn(7, 5)}
    state = {name: torch.zeros_like(each).half() for name, each in weights.items()}
    state["flag"] = state["flag"].bool()
    hr.open(saved(weights, tmp_path / "a.pt", is_zip)).restore({"model": state}, cast=True)
    assert_same(state, {name: each.to(state[name].dtype) for name, each in weights.items()})


def test_a_sharded_bfloat16_folder_loads_as_from_pretrained_does(tmp_path):
    gpt2(0).bfloat16().save_pretrained(tmp_path, max_shard_size="6KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    ours, theirs = GptJob(1), GptJob(1)
    hr.open(tmp_path).restore({"model": ours.model}, cast=True)
    loaded = transformers.GPT2LMHeadModel.from_pretrained(tmp_path, dtype=torch.float32)
    theirs.model.load_state_dict(loaded.state_dict())
    assert_same(ours.train().weights(), theirs.train().weights())

    next(tmp_path.glob("*.safetensors")).unlink()
    with pytest.raises(hr.DamageError, match="No such file"):
        hr.open(tmp_path)


def test_an_old_folder_of_the_base_model_loads_into_one_with_a_head(tmp_path):
    model, fresh = gpt2(0), gpt2(1)
    weights = model.transformer.state_dict() | {"h.0.attn.bias": torch.ones(1, 1, 8, 8)}
    saved(weights, tmp_path / "pytorch_model.bin", is_zip=False)
    hr.open(tmp_path).restore({"model": fresh})
    assert_same(fresh.state_dict(), model.state_dict())


def test_the_run_of_a_stock_trainer(tmp_path):
    job = GptJob(0)
    rows = [dict.fromkeys(("input_ids", "labels"), torch.arange(8))] * 4
    settings = transformers.TrainingArguments(
        tmp_path, max_steps=2, save_steps=1, use_cpu=True, disable_tqdm=True, max_grad_norm=0
    )
    optimizers = job.optim, job.scheduler
    transformers.Trainer(job.model, settings, train_dataset=rows, optimizers=optimizers).train()
    fresh = GptJob(1)
    state = {"model": fresh.model, "optimizer": fresh.optim, "scheduler": fresh.scheduler}
    assert (hr.open(tmp_path, step=1).step, hr.open(tmp_path).restore(state)) == (1, 2)
    assert_same(fresh.train().weights(), job.train().weights())
    assert hr.open(tmp_path).load()["rng_state"]["numpy"][0] == "MT19937"


@pytest.mark.parametrize("name", ["job.pt", "old.pt", "dcp"])
def test_the_files_of_the_oldest_supported_torch(name):
    model = torch.nn.Linear(3, 2)
    optim = torch.optim.AdamW(model.parameters())
    assert hr.open(FIXTURES / "torch-2.11" / name).restore({"model": model, "optim": optim}) == 1
    assert_same(model.weight.detach(), torch.arange(6.0).view(2, 3))
    assert_same(optim.state[model.bias]["exp_avg"], torch.tensor([0.5, 1]))
    assert optim.param_groups[0]["betas"] == (0.5, 0.75)


def test_a_run_of_files_gives_its_highest_step_or_asks(tmp_path):
    for step in (9, 10):
        saved({"w": torch.ones(step)}, tmp_path / f"ckpt_{step}.pt")
    assert (hr.open(tmp_path).step, hr.open(tmp_path, step=9).step) == (10, 9)
    saved({"w": torch.ones(1)}, tmp_path / "best.pt")
    with pytest.raises(hr.UsageError, match=r"open one of them: best\.pt, ckpt_9\.pt"):
        hr.open(tmp_path)


def write_each(folder):
    """Gives the path to open and the file with the data, for each format."""
    weights = {"a": torch.ones(5000), "b": torch.arange(9000.0)}
    (folder / "step-3").mkdir(parents=True)
    safetensors.torch.save_file(weights, folder / "step-3/model.safetensors")
    dcp.save(weights, checkpoint_id=folder / "step-4")
    return weights, [
        (saved(weights, folder / "step-1.pt"),) * 2,
        (saved(weights, folder / "step-2.pt", is_zip=False),) * 2,
        (folder / "step-3", folder / "step-3/model.safetensors"),
        (folder / "step-4", folder / "step-4/__0_0.distcp"),
    ]


def test_the_error_of_a_checkpointer_gives_the_line_that_imports(tmp_path):
    weights, _ = write_each(tmp_path)
    with pytest.raises(hr.UsageError) as refusal:
        hr.Checkpointer(tmp_path).restore({})
    lines = re.findall(r"hr\.open.*", str(refusal.value))
    assert len(lines) == 4
    for line in lines:
        state = {"model": {name: torch.zeros_like(each) for name, each in weights.items()}}
        eval(line, {"hr": hr, "state": state})
        assert_same(state["model"], weights)


def test_the_command_takes_each_format(cli, tmp_path):
    weights, places = write_each(run := tmp_path / "run")
    assert listed(cli, run) == [path.name for path, _ in places]
    assert cli("verify", run).count("no checksum") == 2
    assert cli("show", run, "--json")["step"] == 4
    for path, _ in places:
        assert "F32[9000]" in cli("show", path)
        cli("export", path, tmp_path / path.stem)
        assert_same(exported(tmp_path / path.stem), weights)


def test_damage_and_truncation_are_found(cli, tmp_path):
    _, places = write_each(tmp_path)
    for path, data in places[0], places[3]:
        flip(data, -9000)
        with pytest.raises(hr.DamageError, match=f"{data.name} is damaged.*CRC-32"):
            hr.open(path).load()
        assert re.findall("tensor .*", cli("verify", path, status=1)) == ["tensor model.b"]
    for path, data in places:
        os.truncate(data, data.stat().st_size - 100)
        with pytest.raises(hr.DamageError, match=f"{data.name} is damaged"):
            hr.open(path)
    (tmp_path / "step-4/.metadata").unlink()
    with pytest.raises(hr.DamageError, match="unfinished"):
        hr.open(tmp_path / "step-4")
    assert "step-4 lacks the .metadata" in cli("verify", tmp_path, status=1)


def test_the_command_names_a_stock_checkpoint_that_lacks_its_weights(cli, tmp_path):
    for name in "checkpoint-1", "checkpoint-2":
        (tmp_path / name).mkdir()
        (tmp_path / name / "trainer_state.json").write_text("{}")
    saved({"w": torch.ones(1)}, tmp_path / "checkpoint-1/pytorch_model.bin")
    assert "cannot read: checkpoint-2" in cli("verify", tmp_path)


class Calls:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def test_a_file_that_was_saved_again_is_not_read_by_its_old_header(tmp_path):
    safetensors.torch.save_file({"a": torch.zeros(3)}, path := tmp_path / "last.safetensors")
    os.utime(path, (0, 0))
    opened = hr.open(path)
    path.write_bytes(safetensors.torch.save({"b": torch.ones(3)}))
    with pytest.raises(hr.DamageError, match="has been written since it was opened"):
        opened.load()


def test_diff_finds_no_change_after_an_import(cli, tmp_path):
    model = network(4)
    state = {"model": model, "optim": trained(torch.optim.Adam, model.parameters())}
    with hr.Checkpointer(tmp_path / "new") as ckpt:
        ckpt.save(1, state)
    wrapped = {"model": torch.nn.DataParallel(model).state_dict()}
    saved(wrapped | {"optim": state["optim"].state_dict()}, tmp_path / "a.pt")
    by_name = dict(zip(state, get_state_dict(*state.values()), strict=True))
    dcp.save(by_name, checkpoint_id=tmp_path / "dcp")
    for old in "a.pt", "dcp":
        assert cli("diff", tmp_path / old, tmp_path / "new", "--json")["changes"] == []
        assert cli("diff", tmp_path / "new", tmp_path / old, "--json")["changes"] == []


def test_oversized_metadata_is_refused(tmp_path):
    def refused(name, content, words):
        (tmp_path / name).write_bytes(content)
        with pytest.raises(hr.DamageError, match=words):
            hr.open(tmp_path if name == ".metadata" else tmp_path / name)

    refused("a.safetensors", (1 << 40).to_bytes(8, "little") + b"{}", "header claims")
    refused(".metadata", b"\x80\x04\x8e" + (1 << 40).to_bytes(8, "little") + b".", "cut short")
    refused(".metadata", b"\x80\x02Nr\xff\xff\xff\xff.", "more values than bytes")
    # Hashing either of these keys would overflow the stack, or never end.
    refused(".metadata", b"\x80\x02}N" + b"\x85" * 10**6 + b"Ns.", "tuple of 257 items")
    refused(".metadata", b"\x80\x02}N" + b"q\0h\0\x86" * 100 + b"Ns.", "in 20 levels")
    refused(".metadata", b"\x80\x04\x95\2\0\0\0\0\0\0\0M\0\0.", "frame that ends within")
    index = {"weight_map": {"w": "../w.safetensors"}}
    refused("a.index.json", json.dumps(index).encode(), "not a plain file name")
    items = [0] * 20000
    sets = {"sets": [Calls(set, items) for _ in range(60)]}
    refused("a.pt", saved(sets, tmp_path / "b.pt").read_bytes(), "repeats")
    nested = [0] * 1000
    for _ in range(4):
        nested = [nested] * 1000
    refused("a.pt", saved({"nested": nested}, tmp_path / "b.pt").read_bytes(), "repeats")


def test_changed_files_are_read_rightly_or_refused(tmp_path):
    were_read = list(itertools.islice(outcomes(tmp_path, seed=1), 400))
    assert 10 < sum(were_read) < 200


def test_a_compressed_archive_is_refused_with_a_remedy(tmp_path):
    shutil.unpack_archive(saved({"step": 1}, tmp_path / "a.pt"), tmp_path, "zip")
    with zipfile.ZipFile(tmp_path / "b.pt", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.write(tmp_path / "a/data.pkl", "a/data.pkl")
    with pytest.raises(hr.UsageError, match="compressed; load it with PyTorch"):
        hr.open(tmp_path / "b.pt")
