import torch
from torch import distributed, nn

from framework.distributed.ddp import DDPStrategy


def test_frozen_batchnorms_statistics_are_not_broadcast_at_each_step(tmp_path, monkeypatch):
    model, sent = nn.Sequential(nn.BatchNorm1d(2).requires_grad_(False).eval(), nn.BatchNorm1d(2)), []
    monkeypatch.setattr(distributed, "_broadcast_coalesced", lambda group, tensors, *_: sent.append(tensors))
    distributed.init_process_group("gloo", (tmp_path / "store").as_uri(), rank=0, world_size=1)
    try:
        strategy = DDPStrategy(model, torch.device("cpu"), False)
        with strategy.micro_batch(0, 1):
            strategy.backward(strategy.forward(lambda own: {"loss": own(torch.rand(4, 2)).sum()})["loss"])
    finally:
        distributed.destroy_process_group()
    assert list(map(id, sent[-1])) == list(map(id, model[1].buffers()))


def test_a_model_whose_only_buffers_are_frozen_trains(tmp_path):
    model = nn.Sequential(nn.BatchNorm1d(2).requires_grad_(False).eval(), nn.Linear(2, 1))
    distributed.init_process_group("gloo", (tmp_path / "store").as_uri(), rank=0, world_size=1)
    try:
        strategy = DDPStrategy(model, torch.device("cpu"), False)
        with strategy.micro_batch(0, 1):
            strategy.backward(strategy.forward(lambda own: {"loss": own(torch.rand(4, 2)).sum()})["loss"])
    finally:
        distributed.destroy_process_group()
    assert model[1].bias.grad.item() == 4
