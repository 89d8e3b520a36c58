import paddle

from headrace._checkpoint import _staging
from headrace._runtime import _devices
from headrace.paddle import _adapter, _memory


class Saver:
    def __init__(self):
        self.reserved = []

    def reserve_staging(self, size, device):
        self.reserved.append((size, device))


def test_staging_is_reserved_for_an_optimizer_and_grows_after_its_first_step(monkeypatch):
    monkeypatch.setattr(_memory, "device_of", lambda _: "xpu:0")
    monkeypatch.setattr(_devices, "native", str)
    model = paddle.nn.Linear(100, 100, bias_attr=False)
    optimizer = paddle.optimizer.Momentum(parameters=model.parameters())
    saver = Saver()
    _adapter.PADDLE.watch()
    _staging.reserve_for({"model": model, "optim": optimizer}, saver, 1)
    for _ in range(3):
        model(paddle.ones([1, 100])).sum().backward()
        optimizer.step()
    assert saver.reserved == [(40_000, "xpu:0"), (80_000, "xpu:0")]
