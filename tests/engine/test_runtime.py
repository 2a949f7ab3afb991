"""Our own passes neither wait for a device nor change the model."""

import pytest
import torch
from torch import nn

from lightning_ood import OODCallback
from tests.networks import Wrapper, body, plain
from tests.support import TEST, TRAIN, loader, trainer


class Twice(Wrapper):
    """Its step gives no usable recording, so the callback runs the model itself."""

    def test_step(self, batch):
        self(batch[0]) + self(-batch[0])


@pytest.mark.parametrize("kind", ["plain", "twice", "dropout"])
def test_no_value_is_read_between_batches(kind):
    """On a GPU each read would be a wait."""

    class Marked(OODCallback):
        def on_test_batch_start(self, trainer, module, batch, index):
            if index == 2:  # The first step is learnt from, and the second checked.
                profiler.start()
            super().on_test_batch_start(trainer, module, batch, index)

        def on_test_epoch_end(self, *arguments):
            profiler.stop()
            super().on_test_epoch_end(*arguments)

    layers = {"body": body().extend([nn.BatchNorm1d(12), nn.Dropout()]), "fc": nn.Linear(12, 3)}
    model, data = (Twice if kind == "twice" else Wrapper)(plain, **layers), loader(*TRAIN)
    profiler = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU])
    trainer(Marked(reference_data=data, mc_dropout=3 * (kind == "dropout"))).test(model, data)
    ran = {event.name for event in profiler.events() if not event.cpu_parent}
    assert "aten::clone" in ran
    assert not ran & {"aten::item", "aten::is_nonzero", "aten::equal", "aten::nonzero"}


def test_passes_of_our_own_leave_every_kind_of_buffer_as_it_was():
    def counting(m, x):
        m.calls += 1
        m.total = m.total + len(x)
        return plain(m, (m.mixing @ x.T).T * m.ones)

    model = Twice(counting, body=body(), fc=nn.Linear(12, 3))
    for name in ("calls", "total"):
        model.register_buffer(name, torch.zeros(()), persistent=False)
    model.register_buffer("mixing", torch.eye(8).to_sparse())
    model.register_buffer("ones", torch.ones(1).expand(8))
    trainer(OODCallback(reference_data=loader(*TRAIN))).test(model, loader(*TEST))
    assert (model.calls, model.total) == (2 * len(loader(*TEST)), 2 * len(TEST[0]))
