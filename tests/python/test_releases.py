import inspect
import pkgutil
import runpy
import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from private_names import private_names_outside

import headrace as hr
from headrace._base import _version_check
from headrace.transformers import _compat

TRAINER = "transformers:Trainer"
MODEL = "transformers:PreTrainedModel"
INTEGRATIONS = "transformers.integrations.integration_utils"
CALLBACK = "lightning.pytorch.callbacks:ModelCheckpoint"
CONNECTOR = "lightning.pytorch.trainer.connectors.checkpoint_connector:_CheckpointConnector"

# The private functions that headrace calls or overrides, and their parameters.
PRIVATE_FUNCTIONS = {
    f"{TRAINER}._finalize_training": "trial num_train_samples start_time",
    f"{TRAINER}._get_output_dir": "trial",
    f"{TRAINER}._load_best_model": "",
    f"{TRAINER}._load_from_checkpoint": "resume_from_checkpoint model",
    f"{TRAINER}._load_optimizer_and_scheduler": "checkpoint",
    f"{TRAINER}._load_rng_state": "checkpoint",
    f"{TRAINER}._maybe_log_save_evaluate": (
        "tr_loss grad_norm model trial epoch ignore_keys_for_eval start_time learning_rate"
    ),
    f"{TRAINER}._prepare_for_training": "max_steps train_dataloader resume_from_checkpoint",
    f"{TRAINER}._push_from_checkpoint": "checkpoint_folder",
    f"{TRAINER}._run_epoch": (
        "model epoch train_dataloader steps_in_epoch num_update_steps_per_epoch trial "
        "ignore_keys_for_eval start_time resume_from_checkpoint epochs_trained "
        "steps_trained_in_current_epoch"
    ),
    f"{TRAINER}._save": "output_dir state_dict",
    f"{TRAINER}._save_checkpoint": "model trial",
    f"{MODEL}._from_config": "config kwargs",
    f"{CALLBACK}._find_last_checkpoints": "trainer",
    f"{CALLBACK}._link_checkpoint": "trainer filepath linkpath",
    f"{CALLBACK}._remove_checkpoint": "trainer filepath",
    f"{CALLBACK}._save_checkpoint": "trainer filepath",
    f"{CALLBACK}._save_last_checkpoint": "trainer monitor_candidates",
    f"{CALLBACK}._save_topk_checkpoint": "trainer monitor_candidates",
    "lightning.fabric.utilities.cloud_io:_load": "path_or_url map_location weights_only",
}
# The private names that headrace reads or sets, by the code that has to go on using them.
PRIVATE_NAMES = {
    f"{TRAINER}._maybe_log_save_evaluate": "_total_loss_scalar _globalstep_last_logged",
    f"{TRAINER}._run_epoch": "_tr_loss",
    f"{MODEL}.add_adapter": "_hf_peft_config_loaded",
    f"{MODEL}._get_dtype_plan": "_keep_in_fp32_modules _keep_in_fp32_modules_strict",
    f"{INTEGRATIONS}:WandbCallback.on_save": "_log_model",
    f"{INTEGRATIONS}:MLflowCallback.on_save": "_log_artifacts",
    f"{CALLBACK}._save_checkpoint": "_last_global_step_saved _last_checkpoint_saved",
    f"{CONNECTOR}._parse_ckpt_path": "_find_last_checkpoints",
    "lightning.pytorch.core.saving:_load_from_checkpoint": "pl_load",
    "lightning.pytorch.loggers:MLFlowLogger.after_save_checkpoint": "_log_model",
    "lightning.pytorch.loggers:WandbLogger.after_save_checkpoint": "_log_model",
}


@pytest.mark.parametrize(
    ("package", "version"),
    [
        ("transformers", "4.57.3"),
        ("transformers", "5.26.9"),
        ("transformers", "5.28.0.dev0"),
        ("accelerate", "1.15.0"),
    ],
)
def test_another_release_is_refused(monkeypatch, package, version):
    monkeypatch.setattr(sys.modules[package], "__version__", version)
    with pytest.raises(hr.UsageError, match=f"does not work with {package} {version}"):
        runpy.run_path(hr.transformers.__file__)


def test_the_extras_ask_for_the_supported_releases():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    supported = set(map("".join, _version_check.SUPPORTED.items()))
    assert supported <= {*extras["transformers"], *extras["lightning"]}


@pytest.mark.parametrize(("name", "parameters"), PRIVATE_FUNCTIONS.items(), ids=PRIVATE_FUNCTIONS)
def test_a_private_function_keeps_its_parameters(name, parameters):
    found = inspect.signature(pkgutil.resolve_name(name)).parameters
    assert [each for each in found if each != "self"] == parameters.split()


@pytest.mark.parametrize(("user", "names"), PRIVATE_NAMES.items(), ids=PRIVATE_NAMES)
def test_a_private_name_is_still_in_use(user, names):
    assert set(names.split()) <= set(inspect.unwrap(pkgutil.resolve_name(user)).__code__.co_names)


@pytest.mark.parametrize(
    ("ours", "stock"),
    [("headrace.transformers:Trainer", TRAINER), ("headrace.lightning:ModelCheckpoint", CALLBACK)],
)
def test_every_private_override_is_listed_and_still_called(ours, stock):
    ours_class, stock_class = pkgutil.resolve_name(ours), pkgutil.resolve_name(stock)
    private = {name for name in vars(ours_class) if name[0] == "_" and name[1] != "_"}
    overrides = {name for name in private if callable(getattr(stock_class, name, None))}
    assert overrides == {name for name in private if f"{stock}.{name}" in PRIVATE_FUNCTIONS}
    source = inspect.getsource(stock_class)
    called_from_outside = set(PRIVATE_NAMES.values())
    assert {name for name in overrides if f"self.{name}(" not in source} <= called_from_outside


def test_the_stock_trainer_saves_through_the_listed_methods():
    trainer = pkgutil.resolve_name(TRAINER)
    called = {*trainer._save_checkpoint.__code__.co_names, *trainer.save_model.__code__.co_names}
    saving = {name for name in called if name.startswith("_save") and hasattr(trainer, name)}
    assert saving - {"_save_tpu"} | {"save_model", "_save_checkpoint"} == {*_compat.SAVING_METHODS}


def test_a_compiled_model_is_unwrapped():
    model = torch.nn.Identity()
    assert _compat.bare_model(SimpleNamespace(model=torch.compile(model, backend="eager"))) is model


@pytest.mark.parametrize("package", ["transformers", "lightning"])
def test_private_names_are_used_only_in_compat(package):
    found = private_names_outside(pkgutil.resolve_name(f"headrace.{package}._compat"))
    # These are headrace's own, except for a state dict's `_metadata` and a named tuple's `_fields`.
    assert set().union(*found.values()) <= {
        "_native",
        "_save",
        "_load",
        "_save_checkpoint",
        "_metadata",
        "_fields",
    }
