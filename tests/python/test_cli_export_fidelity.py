"""An export loads with the saved values, types and shapes, or is refused."""

import collections
import json

import numpy as np
import pytest
import torch
import transformers
from commands import exported, save
from support import assert_same

from headrace._base._errors import UsageError
from headrace.cli import _fidelity
from headrace.cli._weights import Weight


def gpt2():
    config = transformers.GPT2Config(n_layer=2, n_embd=8, n_head=1, vocab_size=16, dtype="float32")
    return transformers.GPT2LMHeadModel(config)


def save_model(run, model):
    save(
        run,
        1,
        state={"model": model},
        files={"config.json": model.config.to_json_string(use_diff=False)},
    )


def assert_loads_as(folder, model):
    loaded = type(model).from_pretrained(folder, dtype="auto")
    assert_same(dict(loaded.state_dict()), dict(model.state_dict()))


def test_weights_that_the_loader_does_not_tie_go_under_every_name(cli, run, out):
    model = gpt2()
    model.transformer.h[1].mlp.c_fc.weight = model.transformer.h[0].mlp.c_fc.weight
    save_model(run, model)
    assert list(cli("export", run, out, "--json")["tied"]) == ["lm_head.weight"]
    assert_loads_as(out, model)


def test_the_configuration_names_the_dtype_of_the_weights(cli, run, out):
    model = gpt2().bfloat16()
    save_model(run, model)
    cli("export", run, out)
    assert_loads_as(out, model)


def test_mixed_dtypes_that_the_loader_would_unify_need_a_dtype(cli, run, out):
    model = gpt2().bfloat16()
    torch.nn.init.normal_(model.transformer.ln_f.float().weight)
    save_model(run, model)
    assert "would cast transformer.ln_f.weight" in cli("export", run, out, status=2)
    cli("export", run, out, "--dtype", "float32")
    assert_loads_as(out, model.float())


def test_tensors_that_the_model_keeps_in_float32_are_not_rounded(cli, run, out, tmp_path):
    config = transformers.T5Config(vocab_size=8, d_model=8, d_kv=4, d_ff=8, num_layers=1)
    model = transformers.T5ForConditionalGeneration(config)
    model.save_pretrained(tmp_path / "stock")
    half = type(model).from_pretrained(tmp_path / "stock", dtype=torch.float16)
    assert {each.dtype for each in half.parameters()} == {torch.float16, torch.float32}
    save_model(run, model)
    cli("export", run, out / "cast", "--dtype", "float16")
    assert_loads_as(out / "cast", half)
    save_model(run, half)
    cli("export", run, out / "mixed")
    assert_loads_as(out / "mixed", half)


def test_an_overflow_is_refused(cli, run, out):
    save(run, 1, state={"model": {"w": torch.tensor([1e6])}})
    assert "w would become infinite" in cli("export", run, out, "--dtype", "float16", status=2)
    cli("export", run, out, "--dtype", "bfloat16")


def test_quantized_weights_take_no_cast_and_need_their_settings(cli, run, out):
    model = {"a.weight": torch.ones(2, 2, dtype=torch.int8), "a.SCB": torch.rand(2)}
    config = {"model_type": "gpt2", "dtype": "bfloat16"}
    save(run, 1, state={"model": model}, files={"config.json": json.dumps(config)})
    assert "no quantization_config" in cli("export", run, out, status=2)
    text = json.dumps(config | {"quantization_config": {}})
    save(run, 2, state={"model": model}, files={"config.json": text})
    assert "leave out --dtype" in cli("export", run, out, "--dtype", "bfloat16", status=2)
    cli("export", run, out)
    assert_same(exported(out), model)
    assert (out / "config.json").read_text() == text


@pytest.mark.parametrize(
    "value",
    [torch.eye(2).to_sparse(), torch.ones(2, dtype=torch.complex128), np.zeros(2, "i2,f4")],
    ids=["sparse", "complex128", "structured"],
)
def test_what_safetensors_cannot_hold_is_refused(cli, run, out, value):
    save(run, 1, state={"model": {"odd": value, "net": {"w": torch.ones(1)}}})
    assert "as they are: odd" in cli("export", run, out, status=2)
    cli("export", run, out, "--prefix", "net")
    assert_same(exported(out), {"w": torch.ones(1)})


def test_extra_state_that_is_no_tensor_is_named(cli, run, out):
    model = collections.OrderedDict({"w": torch.ones(1), "a._extra_state": {"scale": 2}})
    save(run, 1, state={"model": model})
    assert "only the tensors in a._extra_state" in cli("export", run, out)


def test_paddles_matrices_are_refused_only_for_linear_layers():
    def check(key, config):
        weights = {key: Weight(key, 0, (8, 8), "F32", 4, "F32")}
        tree = {"dict": [key, {"tensor": key, "framework": "paddle"}]}
        return _fidelity.check_layout(tree, weights, config)

    assert not check("transformer.h.0.attn.c_proj.weight", gpt2().config.to_dict())
    assert "nothing is transposed" in check("w", {"model_type": "unheard of"})[0]
    with pytest.raises(UsageError, match=r"load bert\.pooler\.dense\.weight transposed"):
        check("bert.pooler.dense.weight", {"model_type": "bert", "num_hidden_layers": 1})
