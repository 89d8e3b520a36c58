import signal
import tracemalloc

import pytest
import torch
from commands import CHUNK, SHARDED, exported, save
from support import assert_same, flip

import headrace as hr
from headrace.cli import _weights


@pytest.mark.parametrize("chunk_bytes", [8, 48, 1 << 20])
def test_export_joins_shards(cli, out, monkeypatch, chunk_bytes):
    monkeypatch.setattr(_weights, "CHUNK_BYTES", chunk_bytes)
    facts = cli("export", SHARDED, out, "--rank", 1, "--max-shard-size", 70, "--json")
    assert "model-00003-of-00003.safetensors" in facts["files"]
    assert_same(exported(out), hr.Checkpointer(SHARDED).load(rank=1)["model"])


def test_export_keeps_other_dtypes_and_odd_shapes(cli, run, out):
    net = {
        "flag": torch.tensor([True, False, True]),
        "count": torch.tensor(7),
        "empty": torch.empty(0, 3, dtype=torch.bfloat16),
        "wave": torch.tensor([1 + 2j]),
    }
    save(run, 1, state={"state_dict": {"net": net, "network": torch.ones(1)}, "x": torch.ones(1)})
    cli("export", run, out, "--prefix", "net", "--dtype", "bfloat16")
    assert_same(exported(out), net)
    cli("export", run, out / "x", "--entry", "x")
    assert_same(exported(out / "x"), {"x": torch.ones(1)})


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_a_cast_rounds_as_pytorch_does(cli, run, out, dtype):
    halves = torch.arange(-(2**15), 2**15, dtype=torch.int16)
    ties = (halves.int() << 16 | 0x8000).view(torch.float32)
    model = {
        "f16": halves.view(torch.float16),
        "bf16": halves.view(torch.bfloat16),
        "ties": ties,
        "f32": torch.randint(-(2**31), 2**31, (2**16,), dtype=torch.int32).view(torch.float32),
        # Not so near a tie that rounding by way of float32, as some releases do, would differ.
        "f64": torch.randn(2**12).double() * 2**14,
    }
    for kind in ("e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz", "e8m0fnu"):
        model[kind] = torch.arange(256).byte().view(getattr(torch, f"float8_{kind}"))
    for name, values in model.items():  # those that overflow are refused
        overflows = values.to(getattr(torch, dtype)).isinf() & values.double().isfinite()
        model[name] = values.view(torch.uint8).view(len(values), -1)[~overflows].view(values.dtype)
    save(run, 1, state={"model": model})
    cli("export", run, out, "--dtype", dtype)
    for name, got in exported(out).items():
        wanted = model[name].to(getattr(torch, dtype))
        assert_same(got.isnan(), wanted.isnan(), name)
        assert_same(got[~got.isnan()], wanted[~wanted.isnan()], name)


def test_an_overflow_names_only_its_own_tensors_among_many_small_ones(cli, run, out):
    model = {f"w{index}": torch.ones(3) for index in range(9)}
    model["w2"][0] = model["w6"][-1] = -1e6
    model["w4"][1] = torch.inf
    save(run, 1, state={"model": model})
    error = cli("export", run, out, "--dtype", "float16", "--json", status=2)["error"]
    assert error.startswith("w2, w6 would become infinite")


def test_export_of_a_huge_row_takes_bounded_memory(cli, run, out, monkeypatch):
    monkeypatch.setattr(_weights, "CHUNK_BYTES", CHUNK)
    row = torch.randn(1, 4 * CHUNK)
    save(run, 1, state={"model": {"row": row}})
    tracemalloc.start()
    try:
        cli("export", run, out, "--dtype", "bfloat16")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 5 * CHUNK
    assert_same(exported(out), {"row": row.bfloat16()})


def test_from_pretrained_opens_an_export(cli, run, out):
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(n_layer=1, n_embd=8, n_head=1, vocab_size=16, dtype="float32")
    model = GPT2LMHeadModel(config)
    files = {
        "config.json": config.to_json_string(use_diff=False),
        "model.safetensors.index.json": "stale",
    }
    (save(run, 1, state={"model": model}, files=files) / "vocab.json").write_text("{}")
    facts = cli("export", run, out, "--dtype", "bfloat16", "--max-shard-size", "2KB", "--json")
    assert facts["tied"] == {"lm_head.weight": "transformer.wte.weight"}
    assert "vocab.json" in facts["files"]
    loaded = GPT2LMHeadModel.from_pretrained(out, dtype="auto")
    assert loaded.lm_head.weight is loaded.transformer.wte.weight
    assert_same(dict(loaded.state_dict()), dict(model.bfloat16().state_dict()))


@pytest.mark.parametrize(
    ("config", "options"),
    [
        ('{"model_type": "x", "tie_word_embeddings": true}', ["--untie"]),
        ('{"model_type": "x", "tie_word_embeddings": false}', []),
        ("{}", []),
    ],
)
def test_tied_weights_can_go_under_every_name(cli, run, out, config, options):
    model = dict.fromkeys(["wte.weight", "lm_head.weight"], torch.ones(2))
    save(run, 1, state={"model": model}, files={"config.json": config})
    cli("export", run, out, *options)
    assert_same(exported(out), model)


def test_an_adapter_is_one_file(cli, run, out):
    state = {"model": {"a": torch.ones(2), "b": torch.ones(2)}}
    save(run, 1, state=state, files={"adapter_config.json": "{}"})
    facts = cli("export", run, out, "--max-shard-size", 1, "--json")
    assert facts["files"] == ["adapter_config.json", "adapter_model.safetensors"]


def test_no_entry_passes_for_the_adapter_that_peft_wrote(cli, run, out):
    files = {"adapter_config.json": "{}", "adapter_model.safetensors": "its own"}
    save(run, 1, state={"trained": {"a.default.weight": torch.ones(2)}}, files=files)
    assert cli("export", run, out / "a", "--json")["files"] == list(files)
    assert (out / "a/adapter_model.safetensors").read_text() == "its own"
    assert "no --dtype" in cli("export", run, out / "b", "--dtype", "float16", status=2)
    facts = cli("export", run, out / "b", "--entry", "trained", "--json")
    assert facts["files"] == ["model.safetensors", "model.safetensors.index.json"]


@pytest.mark.parametrize("file", ["model.safetensors", "config.json"])
def test_export_of_damage_leaves_nothing(cli, run, out, file):
    flip(save(run, 1, 2, files={"config.json": "{}"}) / file, -1)
    assert f"{file} is damaged" in cli("export", run, out, status=1)
    assert list(out.parent.iterdir()) == [run]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_export_leaves_nothing(cli, out, monkeypatch, number):
    def interrupt(*_):
        assert not out.exists()
        signal.raise_signal(number)

    monkeypatch.setattr(_weights, "_cast", interrupt)
    default = signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL
    before = signal.signal(number, default)
    try:
        cli("export", SHARDED, out, status=128 + number)
    finally:
        signal.signal(number, before)
    assert not list(out.parent.iterdir())


def test_export_overwrites_nothing(cli, out, monkeypatch):
    out.mkdir()
    mine = out / "model.safetensors"

    def write_mine(*_):
        mine.write_text("mine")
        return []

    monkeypatch.setattr(_weights, "write", write_mine)
    for target in (out, out, mine):  # taken during the export, and then before it
        assert "overwrites nothing" in cli("export", SHARDED, target, status=2)
    assert list(out.parent.rglob("*")) == [out, mine]
    assert mine.read_text() == "mine"
