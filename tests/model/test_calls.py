"""The call of the model is learnt from the user's own step."""

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

from lightning_ood import DetectorSuite, GuardedModel, OODCallback
from tests.modules import Stepping, mlp, train_and_test
from tests.networks import assert_close
from tests.support import FAR, TEST, TRAIN, VAL, Model, loader, trainer


def inner():
    return Stepping(lambda m, b: cross_entropy(m.model(b[0]), b[1]), model=mlp(8, 3))


def chained():
    return Stepping(
        lambda m, b: cross_entropy(m.head(m.flat(m.body(b[0]))), b[1]),
        body=mlp(8, 12),
        flat=nn.Flatten(),
        head=nn.Linear(12, 3),
    )


def assert_served(model, ood, *args, **kwargs):
    """By the saved file too. Returns the guard's output."""
    output, p_value, _ = GuardedModel(model, DetectorSuite.load("checkpoints/ood.safetensors"))(
        *args, **kwargs
    )
    torch.testing.assert_close(p_value, ood.p_values["id"], rtol=0, atol=0.011)
    return output


@pytest.mark.parametrize("make", [inner, chained])
@pytest.mark.parametrize("sanity_steps", [0, 2])
def test_a_module_without_forward(make, sanity_steps):
    model, data = make(), (loader(*each) for each in (TRAIN, VAL, TEST))
    ood, logged = train_and_test(model, *data, FAR, num_sanity_val_steps=sanity_steps)
    assert model.steps == sanity_steps + 2 * (7 + 4) + 3  # None of them was ours.
    assert logged["far/combined/auroc"] > 0.95
    assert "id/combined/aurc" in logged
    expected = nn.Sequential(*model.children())(TEST[0])
    assert assert_served(model, ood, TEST[0]).equal(expected)
    trainer(later := OODCallback()).test(model, loader(*TEST))
    assert_close(later.scores["id"]["combined"], ood.scores["id"]["combined"])


def test_the_inner_network_can_be_guarded_alone():
    model = Stepping(lambda m, b: m.model(b[0]).mean(), model=mlp(8, 3))
    data = {"reference_data": loader(TRAIN[0]), "calibration_data": loader(VAL[0])}
    trainer(ood := OODCallback(task="generic", **data)).test(model, loader(TEST[0]))
    assert_close(GuardedModel(model.model, ood.suite)(TEST[0]).p_value, ood.p_values["id"])


def test_training_alone_shows_the_call_and_is_not_changed():
    def train(*callbacks):
        torch.manual_seed(0)
        trainer(*callbacks).fit(model := inner(), loader(*TRAIN, shuffle=True))
        return model

    model = train(ood := OODCallback(calibration_data=loader(*VAL)))
    torch.testing.assert_close(model.state_dict(), train().state_dict(), rtol=0, atol=0)
    assert GuardedModel(model, ood.suite)(9 * FAR).is_ood.all()


@pytest.mark.parametrize("job", ["test", "validate", "predict"])
def test_a_job_without_training_learns_from_its_first_step(job):
    class Scoring(Stepping):
        def test_step(self, batch):
            self.training_step(batch)
            seen.append(ood.batch_scores()["energy"])

        validation_step = predict_step = test_step

    seen, model = [], Scoring(inner().loss, model=mlp(8, 3))
    ood = OODCallback(["energy"], reference_data=loader(*TRAIN), calibration_data=loader(*VAL))
    getattr(trainer(ood), job)(model, loader(*TEST))
    assert model.steps == 3
    assert_close(ood.scores["id"]["energy"], -model.model(TEST[0]).logsumexp(1))
    assert_close(torch.cat(seen), ood.scores["id"]["energy"])


def test_the_step_outranks_a_forward_that_does_something_else():
    class Bypassing(Model):
        def forward(self, x):
            return self.net(x / 5)

        def test_step(self, batch):
            self.net(batch[0])

    ood = OODCallback(["energy"], reference_data=loader(*TRAIN))
    trainer(ood).test(model := Bypassing().eval(), loader(*TEST))
    assert_close(ood.scores["id"]["energy"], -model.net(TEST[0]).logsumexp(1))


def test_a_forward_that_makes_the_steps_call_is_the_one_served():
    class Probabilities(Model):
        def forward(self, x):
            return self.net(x).softmax(1)

        def test_step(self, batch):
            self.net(batch[0])

    ood = OODCallback(reference_data=loader(*TRAIN), calibration_data=loader(*VAL))
    trainer(ood).test(model := Probabilities().eval(), loader(*TEST))
    assert GuardedModel(model, ood.suite)(FAR).output.equal(model(FAR))


class Tabular(Stepping):
    def forward(self, numbers, kinds=None):
        return self.net(numbers if kinds is None else numbers + self.kinds(kinds))


@pytest.mark.parametrize("call", [lambda m: m, lambda m: m.forward])
def test_several_inputs(call):
    model = Tabular(
        lambda m, b: cross_entropy(call(m)(b[0], b[1]), b[2]),
        net=mlp(8, 3),
        kinds=nn.Embedding(5, 8),
    )
    data = [loader(x, torch.arange(len(x)) % 5, y) for x, y in (TRAIN, VAL, TEST)]
    ood, logged = train_and_test(model, *data, loader(FAR, torch.arange(len(FAR)) % 5))
    assert logged["far/combined/auroc"] > 0.95
    assert logged["id/combined/aurc"] < 0.05
    assert_served(model, ood, *data[2].dataset.tensors[:2])
    with pytest.raises(ValueError, match="this batch lacks"):
        trainer(OODCallback(ood_data={"far": FAR})).test(model, data[2])


def test_a_last_item_that_no_loss_explains_is_asked_about():
    model = Tabular(lambda m, b: m(*b).mean(), net=mlp(8, 3), kinds=nn.Embedding(5, 8))
    with pytest.raises(ValueError, match="may be the labels"):
        trainer(OODCallback(reference_data=loader(*TRAIN))).test(model, loader(*TEST))


def test_a_model_that_cannot_run_without_its_labels_is_read_inside():
    class Losing(Stepping):
        def forward(self, x, answers):
            return cross_entropy(self.net(x), answers)

    model = Losing(lambda m, b: m(*b), net=mlp(8, 3))
    ood, logged = train_and_test(model, *(loader(*each) for each in (TRAIN, VAL, TEST)), FAR)
    assert logged["id/combined/aurc"] < 0.05
    assert assert_served(model, ood, TEST[0]).equal(model.net(TEST[0]))


@pytest.mark.parametrize("job", ["fit", "validate"])
def test_a_step_that_transforms_its_input_is_asked_for_forward(job):
    model = Stepping(lambda m, b: cross_entropy(m.model(b[0] / 5), b[1]), model=mlp(8, 3))
    fitter = trainer(OODCallback(reference_data=loader(*TRAIN)))
    with pytest.raises(ValueError, match="forward="):
        getattr(fitter, job)(model, loader(*TEST))
    assert (fitter.global_step, model.steps) == (0, 1)


def test_raw_strings():
    class Letters(nn.Module):
        def __init__(self):
            super().__init__()
            self.bag, self.fc = nn.EmbeddingBag(128, 8), nn.Linear(8, 2)

        def forward(self, texts):
            return self.fc(torch.cat([self.bag(torch.tensor([[*x.encode()]])) for x in texts]))

    def texts(start):
        return [(f"{('red', 'blue')[n % 2]} {n**5}", n % 2) for n in range(start, start + 96)]

    model = Stepping(lambda m, b: cross_entropy(m.model(list(b[0])), b[1]), model=Letters())
    data = (DataLoader(texts(start), 32) for start in (100, 200, 300))
    ood, logged = train_and_test(model, *data, [f"WHAT {n}?" for n in range(40)])
    assert logged["far/combined/auroc"] > 0.95
    assert_served(model, ood, [text for text, _ in texts(300)])


@pytest.mark.parametrize("whole", [False, True])
def test_graphs(whole):
    geometric = pytest.importorskip("torch_geometric")

    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.fc = geometric.nn.GCNConv(8, 12), nn.Linear(12, 3)

        def forward(self, *given):
            x, edges, owners = (given[0].x, given[0].edge_index, given[0].batch) if whole else given
            return self.fc(geometric.nn.global_mean_pool(self.conv(x, edges).relu(), owners))

    def graphs(x, y=None):
        made = []
        for n, centre in enumerate(x):
            nodes = torch.arange(3 + n % 4)
            ring, values = torch.stack([nodes, nodes.roll(1)]), torch.randn(len(nodes), 8)
            made.append(geometric.data.Data(centre + values, ring, y=None if y is None else y[[n]]))
        return geometric.loader.DataLoader(made, 25)

    def inputs(batch):
        return [batch] if whole else [batch.x, batch.edge_index, batch.batch]

    model = Stepping(lambda m, b: cross_entropy(m.model(*inputs(b)), b.y), model=Network())
    data = [graphs(*each) for each in (TRAIN, VAL, TEST)]
    ood, logged = train_and_test(model, *data, graphs(FAR))
    assert logged["far/combined/auroc"] > 0.9
    assert "id/combined/aurc" in logged
    assert_served(model, ood, *inputs(geometric.data.Batch.from_data_list(data[2].dataset)))
