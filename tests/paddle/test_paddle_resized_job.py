"""Resuming on another number of ranks."""

import paddle

import headrace as hr


def fresh_state():
    model = paddle.nn.Linear(2, 2)
    return {"model": model, "optim": paddle.optimizer.SGD(0.1, parameters=model.parameters())}


def save_with_a_gradient_on_one_rank(rank, folder):
    state = fresh_state()
    if rank == 0:
        state["model"].bias.sum().backward()
        state["optim"].clear_grad()
    with hr.Checkpointer(folder) as ckpt:
        ckpt.save(0, state)


def test_which_parameters_a_rank_has_used_needs_no_choice(pair, tmp_path):
    pair.call(save_with_a_gradient_on_one_rank, tmp_path)
    state = fresh_state()
    assert hr.Checkpointer(tmp_path).restore(state) == 0
    assert state["model"].bias.grad.tolist() == [0, 0]
