"""Where the default reads a model, for networks as people write them."""

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations
from torch.nn.utils.rnn import pack_padded_sequence

from lightning_ood import DetectorSuite, GuardedModel, OODCallback
from lightning_ood.detectors import KNN, Energy, Mahalanobis, ReAct
from tests.networks import Wrapper, assert_close, network, plain, run
from tests.support import FAR, TEST, TRAIN, VAL, Model, fit, loader


def images(count, side=12):
    """Smooth, as photographs are."""
    coarse = torch.rand(count, 3, 3, 3)
    return nn.functional.interpolate(coarse, side, mode="bilinear") + 0.02 * torch.randn(
        count, 3, side, side
    )


def guard_on(model, x, batch_size=32, **options):
    labels = torch.arange(len(x)) % 3
    parts = zip(x.chunk(2), labels.chunk(2), strict=True)
    return GuardedModel.fit(model, *(loader(*p, batch_size=batch_size) for p in parts), **options)


def views_of(guard):
    return [each.view for each in guard.suite.detectors.values() if each.view]


class Residual(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first, self.second = (nn.Conv2d(width, width, 3, padding=1) for _ in range(2))
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x):
        out = self.second(self.relu(self.first(x)))
        out += x
        return self.relu(out)


class ResNet(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.conv, self.relu = nn.Conv2d(3, width, 3), nn.ReLU(inplace=True)
        for name in ("layer1", "layer2", "layer3", "layer4"):
            self.add_module(name, nn.Sequential(Residual(width), Residual(width)))
        self.pool, self.fc = nn.AdaptiveAvgPool2d(1), nn.Linear(width, 3)

    def forward(self, x):
        x = self.layer4(self.layer3(self.layer2(self.layer1(self.relu(self.conv(x))))))
        return self.fc(self.pool(x).flatten(1))


def test_a_resnet_is_read_at_its_input_its_stem_and_each_stage():
    guard = guard_on(ResNet(), images(200))
    assert views_of(guard) == ["input", "relu", "layer1", "layer2", "layer3", "layer4"]


def patches():
    layers = [nn.TransformerEncoderLayer(16, 2, 16, batch_first=True) for _ in range(4)]
    return Wrapper(
        lambda m, x: m.fc(m.norm(m.blocks(m.embed(x).flatten(2).mT)).mean(1)),
        embed=nn.Conv2d(3, 16, 4, 4),
        blocks=nn.Sequential(*layers),
        norm=nn.LayerNorm(16),
        fc=nn.Linear(16, 3),
    )


def weight_tied():
    def forward(m, x):
        x = m.relu(m.stem(x))
        for _ in range(3):
            x = m.relu(m.block(x))
        return m.fc(m.relu(m.hidden(x.mean((2, 3)))))

    stem, block = parametrizations.weight_norm(nn.Conv2d(3, 8, 3)), nn.Conv2d(8, 8, 1)
    layers = {"hidden": nn.Linear(8, 8), "fc": nn.Linear(8, 3), "relu": nn.ReLU(True)}
    return Wrapper(forward, stem=stem, block=block, **layers)


def channels_last_bytes():
    return Wrapper(lambda m, x: m.net(x.permute(0, 3, 1, 2) / 255), net=ResNet())


@pytest.mark.parametrize(
    ("make", "form"),
    [
        (ResNet, lambda x: x),
        (patches, lambda x: x),
        (weight_tied, lambda x: x),
        (channels_last_bytes, lambda x: (255 * x).clamp(0, 255).byte().permute(0, 2, 3, 1)),
    ],
)
def test_broken_images_are_flagged_and_others_are_not(make, form):
    guard, fresh = guard_on(make(), form(images(800))), images(400)
    assert views_of(guard)[0] == "input"
    assert len(views_of(guard)) >= 3
    assert guard(form(fresh)).is_ood.float().mean() == pytest.approx(0.05, abs=0.04)
    flat = torch.linspace(0, 1, 9)[:, None, None, None].expand(-1, 3, 12, 12)
    blurred = nn.functional.avg_pool2d(fresh, 3, 1, 1, count_include_pad=False)
    for broken in (flat, torch.rand_like(fresh), 255 * fresh, fresh / 255, blurred):
        assert guard(form(broken)).is_ood.all()


def test_images_may_change_their_size():
    guard = guard_on(ResNet(), images(200))
    assert guard(images(3, 20)).p_value.shape == (3,)


def test_a_flat_input_may_turn_out_to_be_a_series_of_any_length():
    model = Wrapper(
        lambda m, x: m.fc(m.lift(x[..., None]).mean(1)), lift=nn.Linear(1, 6), fc=nn.Linear(6, 3)
    )
    data = [[(torch.randn(50, n), torch.arange(50) % 3) for n in (9, 14, 5)] for _ in range(2)]
    assert GuardedModel.fit(model, *data)(100 * torch.randn(9, 20)).is_ood.all()


def test_a_wide_stage_is_capped():
    layers = nn.Conv2d(3, 1500, 1), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    guard = guard_on(nn.Sequential(*layers, nn.Linear(1500, 8), nn.Linear(8, 3)), images(100, 4))
    assert guard.suite.detectors[f"shift_{views_of(guard)[1]}"].centre.shape == (512,)


@pytest.mark.parametrize("last", [nn.LayerNorm(16), nn.Tanh()])
def test_a_table_in_raw_units_shows_one_changed_column(last):
    units = 10.0 ** torch.arange(-3, 5)
    model = Wrapper(
        lambda m, x: m.net((x / units).nan_to_num()),
        net=nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 16), last, nn.Linear(16, 3)),
    )
    x = torch.randn(1200, 8) * units
    x[::50, 2] = torch.nan
    guard, fresh = guard_on(model, x[:1000]), x[1000:].nan_to_num()
    assert views_of(guard) == ["input", "net.1"]
    for column in torch.eye(8):
        assert guard(fresh + 8 * column * units).is_ood.float().mean() > 0.97
    assert guard(fresh * 1000).is_ood.all()


class Text(nn.Module):
    """Each kind leaves padding out of its own features, and tells nobody how."""

    def __init__(self, kind, pad):
        super().__init__()
        self.kind, self.pad = kind, pad
        self.words, self.places = nn.Embedding(30, 8), nn.Embedding(40, 8)
        self.lstm = nn.LSTM(8, 4, bidirectional=True)
        self.cell = nn.GRUCell(8, 8)
        layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=kind == "nested")
        self.encoder = nn.TransformerEncoder(layer, 4, enable_nested_tensor=kind == "nested")
        self.conv = nn.Conv1d(8, 8, 2)
        self.fc = nn.Linear(8, 3)

    def forward(self, ids):
        real = ids != self.pad
        x = self.words(ids) + self.places(torch.arange(ids.shape[1]))
        if self.kind == "packed":
            packed = pack_padded_sequence(x.transpose(0, 1), real.sum(1), enforce_sorted=False)
            return self.fc(self.lstm(packed)[1][0].transpose(0, 1).flatten(1))
        if self.kind == "cell":
            state = torch.zeros_like(x[:, 0])
            for step in range(ids.shape[1]):
                state = self.cell(x[:, step], state).where(real[:, step, None], state)
            return self.fc(state)
        if self.kind == "conv":
            x, real = self.conv(x.mT).mT, real[:, 1:]
        elif self.kind == "nested":
            x = self.encoder(x, src_key_padding_mask=~real)
        else:
            x = self.encoder(x.transpose(0, 1), src_key_padding_mask=~real).transpose(0, 1)
        return self.fc((x * real[..., None]).sum(1) / real.sum(1, keepdim=True))


def padded(count, length, pad, value=lambda *shape: torch.randint(2, 30, shape)):
    lengths = torch.randint(3, 9, (count,))
    x = value(count, length)
    x[torch.arange(length) >= lengths[:, None]] = pad
    return x, lengths


def assert_ignores_padding(guard, alone, together):
    each = torch.cat([guard(*arguments).p_value for arguments in alone])
    torch.testing.assert_close(each, guard(*together).p_value, rtol=0, atol=0.011)


@pytest.mark.filterwarnings("ignore:.*nested")
@pytest.mark.parametrize("kind", ["packed", "cell", "conv", "nested", "time_first"])
@pytest.mark.parametrize(("pad", "batch_size"), [(0, 32), (1, 12), (0, 8)])
def test_text_scores_the_same_alone_as_padded_in_a_batch(kind, pad, batch_size):
    """A batch size of 12 is also the length, and 8 the width, so shapes alone tell nothing."""
    guard = guard_on(Text(kind, pad), padded(400, 12, pad)[0], batch_size)
    assert "words" in views_of(guard)
    assert "places" not in views_of(guard)
    ids, lengths = padded(20, 30, pad)
    with torch.no_grad():
        alone = [(row[None, :length],) for row, length in zip(ids, lengths, strict=True)]
        assert_ignores_padding(guard, alone, (ids,))


@pytest.mark.parametrize("layer", [None, "lstm"])
@pytest.mark.parametrize("fill", [0, 7])
def test_a_series_is_read_up_to_its_length(layer, fill):
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm, self.fc = nn.LSTM(2, 6, batch_first=True), nn.Linear(6, 3)

        def forward(self, x, lengths):
            return self.fc(self.lstm(x)[0][torch.arange(len(x)), lengths - 1])

    def series(count, length):
        return padded(count, length, fill, lambda *shape: torch.randn(*shape, 2))

    data = [loader(*series(200, 10), torch.arange(200) % 3) for _ in range(2)]
    options = {"forward": lambda m, batch: m(*batch[:2]), "get_labels": lambda batch: batch[2]}
    guard = GuardedModel.fit(Recurrent(), *data, layer=layer, **options)
    x, lengths = series(20, 25)
    alone = [(row[None, :n], n[None]) for row, n in zip(x, lengths, strict=True)]
    assert_ignores_padding(guard, alone, (x, lengths))
    assert guard(x.cumsum(1) * 9, lengths).is_ood.all()


def test_any_feature_detector_takes_a_view_which_a_later_in_place_layer_leaves_alone():
    layers = nn.Conv1d(2, 5, 1), nn.ReLU(True), nn.Flatten(), nn.Linear(20, 3)
    model = Wrapper(lambda m, x: m.net(x.view(-1, 2, 4)), net=nn.Sequential(*layers))
    detectors = [Mahalanobis(0.1, view="net.0"), KNN(view="input"), KNN(), "energy"]
    ood, logged = run(model, detectors=detectors)
    train, test = (layers[0](x.view(-1, 2, 4)).mean(2) for x in (TRAIN[0], TEST[0]))
    expected = DetectorSuite([Mahalanobis(0.1)]).fit(train, TRAIN[1]).score(test)
    assert_close(ood.scores["id"]["mahalanobis"], expected["mahalanobis"])
    expected = DetectorSuite(["knn"]).fit(TRAIN[0]).score(TEST[0])
    assert_close(ood.scores["id"]["knn_input"], expected["knn"])
    assert {"far/novelty/auroc", "far/shift/auroc", "far/knn/auroc"} <= logged.keys()


def test_views_can_be_named_or_left_out():
    for views in (["body.0"], []):
        ood, _ = run(network(plain), views=views)
        assert [each.view for each in ood.suite.detectors.values() if each.view] == views


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"views": ["bodi"]}, "Did you mean 'body'"),
        ({"views": "body"}, "list"),
        ({"views": ["body"], "detectors": ["knn"]}, "view="),
        ({"detectors": [Energy(view="body")]}, "takes no `view`"),
        ({"detectors": [ReAct(view="body")]}, "takes no `view`"),
    ],
)
def test_a_view_that_cannot_be_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        run(network(plain), **options)


def test_features_alone_are_judged_as_if_there_had_been_no_views():
    ood, plainly = OODCallback(), OODCallback(views=[], name="plain")
    _, model = fit(ood, plainly)
    z = model.features(torch.cat([TEST[0], FAR]))
    for suite in (ood.suite, DetectorSuite.load("checkpoints/ood.safetensors")):
        torch.testing.assert_close(suite.score(z), plainly.suite.score(z))
        assert suite.p_value(z).equal(plainly.suite.p_value(z))
        assert suite.p_value_of(suite.score(z)["combined"]).equal(suite.p_value(z))
    assert ood.suite.p_value_of(ood.scores["id"]["combined"], views=True).equal(ood.p_values["id"])


def test_calibrating_on_features_alone_leaves_no_stale_calibration():
    ood = OODCallback()
    _, model = fit(ood)
    with pytest.warns(UserWarning, match="dropped"):
        suite = ood.suite.calibrate(model.features(TEST[0]))
    assert GuardedModel(model, suite)(FAR).p_value.equal(suite.p_value(model.features(FAR)))


def test_a_step_that_calls_the_inner_network_shares_its_forward_pass():
    class Inner(Model):
        def test_step(self, batch):
            self.net(batch[0])

    ood, calls = OODCallback(), []
    fitter, model = fit(ood, model=Inner())
    model.net[0].register_forward_hook(lambda _, x, __: calls.append(len(x[0])))
    fitter.test(model, loader(*VAL))
    assert calls == [32, 32, 32, 5]
    assert "shift_input" in ood.scores["id"]


@pytest.mark.parametrize("make", [ResNet, patches])
def test_the_default_exports(make):
    guard, x = guard_on(make(), images(200)), images(5)
    rows = {0: torch.export.Dim("rows")}
    program = torch.export.export(guard, (images(2),), dynamic_shapes=[(rows,)])
    torch.testing.assert_close(program.module()(x)[1], guard(x).p_value, rtol=0, atol=0.011)
