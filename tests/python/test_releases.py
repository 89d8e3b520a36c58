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
from transformers_jobs import IS_TRANSFORMERS_4, trained

import headrace as hr
from headrace._base import _version_check
from headrace.transformers import _compat, _overrides

TRAINER = "transformers:Trainer"
MODEL = "transformers:PreTrainedModel"
INTEGRATIONS = "transformers.integrations.integration_utils"
CALLBACK = "lightning.pytorch.callbacks:ModelCheckpoint"
CONNECTOR = "lightning.pytorch.trainer.connectors.checkpoint_connector:_CheckpointConnector"

# The private functions that headrace calls or overrides, and their parameters.
PRIVATE_FUNCTIONS = {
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
    f"{MODEL}.add_adapter": "_hf_peft_config_loaded",
    f"{MODEL}.{'from_pretrained' if IS_TRANSFORMERS_4 else '_get_dtype_plan'}": (
        "_keep_in_fp32_modules _keep_in_fp32_modules_strict"
    ),
    f"{INTEGRATIONS}:WandbCallback.on_save": "_log_model",
    f"{INTEGRATIONS}:MLflowCallback.on_save": "_log_artifacts",
    f"{CALLBACK}._save_checkpoint": "_last_global_step_saved _last_checkpoint_saved",
    f"{CONNECTOR}._parse_ckpt_path": "_find_last_checkpoints",
    f"{CALLBACK}.setup": "get_filesystem",
    "lightning.pytorch.core.saving:_load_from_checkpoint": "pl_load",
    "lightning.pytorch.loggers:MLFlowLogger.after_save_checkpoint": "_log_model",
    "lightning.pytorch.loggers:WandbLogger.after_save_checkpoint": "_log_model",
}


@pytest.mark.parametrize(
    ("package", "version"), [("transformers", "4.56.2"), ("accelerate", "1.11.0")]
)
def test_an_older_release_is_refused(monkeypatch, package, version):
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


def test_every_private_override_of_lightning_is_listed_and_still_called():
    ours, stock = "headrace.lightning:ModelCheckpoint", CALLBACK
    ours_class, stock_class = pkgutil.resolve_name(ours), pkgutil.resolve_name(stock)
    private = {name for name in vars(ours_class) if name[0] == "_" and name[1] != "_"}
    overrides = {name for name in private if callable(getattr(stock_class, name, None))}
    assert overrides == {name for name in private if f"{stock}.{name}" in PRIVATE_FUNCTIONS}
    source = inspect.getsource(stock_class)
    called_from_outside = set(PRIVATE_NAMES.values())
    assert {name for name in overrides if f"self.{name}(" not in source} <= called_from_outside


def test_every_override_of_the_trainer_is_checked():
    stock = pkgutil.resolve_name(TRAINER)
    ours = {*vars(_overrides.Outer), *vars(_overrides.Inner)}
    overrides = {name for name in ours if inspect.isfunction(getattr(stock, name, None))}
    assert overrides <= _compat.HOOKS.keys()
    assert _compat.changed_hook() is None


def test_a_newer_release_is_not_refused_for_its_number(monkeypatch, run):
    for package in ("transformers", "accelerate"):
        monkeypatch.setattr(sys.modules[package], "__version__", "99.0.0")
    runpy.run_path(hr.transformers.__file__)
    trained(run, max_steps=1)
    assert (run / "checkpoint-1/manifest.json").exists()


@pytest.mark.parametrize("change", ["takes", "also calls _save_averages", "no longer uses"])
def test_a_release_with_other_hooks_is_left_to_the_stock_code(monkeypatch, run, change):
    stock = pkgutil.resolve_name(TRAINER)
    save, log = stock._save_checkpoint, stock._maybe_log_save_evaluate

    def with_a_parameter(self, model, trial, _metrics=None):
        save(self, model, trial)

    def with_more_state(self, model, trial):
        self._save_averages()
        save(self, model, trial)

    def bypassing(
        self, tr_loss, grad_norm, model, trial, epoch, ignore_keys_for_eval, start_time, **_
    ):
        log(self, tr_loss, grad_norm, model, trial, epoch, ignore_keys_for_eval, start_time)

    name, function = {
        "takes": ("_save_checkpoint", with_a_parameter),
        "also calls _save_averages": ("_save_checkpoint", with_more_state),
        "no longer uses": ("_maybe_log_save_evaluate", bypassing),
    }[change]
    monkeypatch.setattr(stock, "_save_averages", lambda _: None, raising=False)
    monkeypatch.setattr(stock, name, function)
    with pytest.warns(UserWarning, match=f"where .*{change}.* the stock code writes"):
        trained(run, max_steps=1)
    assert (run / "checkpoint-1/rng_state.pth").exists()


def test_a_compiled_model_is_unwrapped():
    model = torch.nn.Identity()
    assert _compat.bare_model(SimpleNamespace(model=torch.compile(model, backend="eager"))) is model


@pytest.mark.parametrize("package", ["transformers", "lightning"])
def test_private_names_are_used_only_in_compat(package):
    found = private_names_outside(pkgutil.resolve_name(f"headrace.{package}._compat"))
    # These are ours, but for a state dict's `_metadata`, a tuple's `_fields` and an audit event.
    assert set().union(*found.values()) <= {
        "_native",
        "_save",
        "_load",
        "_save_checkpoint",
        "_metadata",
        "_fields",
        "_thread",
    }
