"""Every private name of Paddle that this adapter uses, including the `paddle.base` package.

Each is here because Paddle has no public equivalent, and each has a test in test_paddle_compat.py.
"""

import functools
from operator import attrgetter

import paddle
from paddle.amp.auto_cast import amp_global_state

from headrace._base._private_names import find_private

_find = functools.partial(find_private, paddle)

core = paddle.base.core
Parameter = paddle.base.framework.EagerParamBase
amp_state = amp_global_state

# Tensors

empty = _find("_C_ops.empty")  # Unlike `paddle.empty`, this takes any kind of place.
is_initialized = _find("Tensor._is_initialized")
local_value = _find("Tensor._local_value")
flat_slice = _find("base.core.DenseTensor._slice")
set_contents = _find("Tensor._set_impl")
bump_version = _find("Tensor._bump_inplace_version")
share_memory = _find("base.core.DenseTensor._share_data_with")
set_shape = _find("base.core.DenseTensor._set_dims")
stream_handle = attrgetter("_as_parameter_.value")  # Each kind of stream has this spelling.

# Gradients

gradient_of = _find("Tensor._grad_ivar")
set_gradient = _find("Tensor._copy_gradient_from")
mark_gradient_filled = _find("Tensor._unset_fake_empty")
selected_rows_values = _find("Tensor._get_tensor_from_selected_rows")
add_post_accumulation_hook = _find("Tensor._register_backward_hook")

# Layers and optimizers

WRAPPED_LAYER = "_layers"
WRAPPED_OPTIMIZER = "_inner_opt"  # `shard_optimizer` sets this attribute and the next.
SHARDING_STAGE = "_shard_fn"
PENDING_STATE = "_accumulators_holder"  # `set_state_dict` leaves tensors here for the next step.
HAVE_ACCUMULATORS = "_already_create_accumulator"  # This set holds parameters' names.
MULTI_PRECISION = "_multi_precision"
LOOKAHEAD_STEP = "_global_step_var"
parameter_groups = attrgetter("_param_groups")
accumulators = attrgetter("_accumulators")
master_weights = attrgetter("_master_weights")
master_weight_namer = attrgetter("_gen_master_weight_var_name")
learning_rate = attrgetter("_learning_rate")
