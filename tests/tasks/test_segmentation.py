import pytest
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from sklearn.metrics import roc_auc_score
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

from lightning_ood import DetectorSuite, GuardedModel, OODCallback
from lightning_ood.functional import aurc
from tests.networks import Wrapper, assert_close
from tests.support import loader, trainer


@pytest.mark.parametrize("stride", [1, 2])
def test_segmentation(stride):
    def images(count, anomalies):
        x, y = torch.randn(count, 3, 8, 8), torch.randint(4, (count, 8, 8))
        y[:, 0] = 255
        x[:anomalies, :, 4:], y[:anomalies, 4:] = 0.1 * x[:anomalies, :, 4:], 9
        return x, y

    model = Wrapper(lambda m, x: {"out": m.conv(x)}, conv=nn.Conv2d(3, 4, 1, stride))
    (x, y), flat, board = images(20, 7), 0.3 * torch.randn(5, 3, 8, 8), TensorBoardLogger("board")
    data = {"reference_data": loader(*images(40, 40)), "calibration_data": loader(*images(30, 5))}
    ood = OODCallback(ood_label=9, ood_data={"flat": flat}, **data)
    (logged,) = trainer(ood, logger=board).test(model, loader(x, y, batch_size=6))
    scores = -nn.functional.interpolate(model(x)["out"], 8, mode="bilinear").amax(1).detach()
    expected = roc_auc_score(y[y != 255] == 9, scores[y != 255])
    assert logged["ood_test/unknown/max_logit/auroc"] == pytest.approx(expected, abs=1e-4)
    inside, outside = scores[y < 4], -model(flat)["out"].amax(1).flatten().detach()
    expected = roc_auc_score([0] * len(inside) + [1] * len(outside), torch.cat([inside, outside]))
    assert logged["ood_test/flat/max_logit/auroc"] == pytest.approx(expected, abs=1e-4)
    assert len(ood.suite.calibration["combined"]) == 25
    assert ood.suite.score(logits=model(x)["out"])["combined"].shape == (
        20,
        8 // stride,
        8 // stride,
    )
    assert_close(GuardedModel(model, ood.suite)(x).p_value, ood.p_values["id"])
    assert "ood_test/id/score_maps" in EventAccumulator(board.log_dir).Reload().Tags()["images"]


def test_volumes_whose_logits_are_coarser_than_their_targets():
    x, y = torch.randn(20, 1, 4, 4, 4), torch.randint(3, (20, 4, 4, 4))
    model = Wrapper(lambda m, x: m.conv(x), conv=nn.Conv3d(1, 3, 2, 2))
    ood = OODCallback(reference_data=loader(x, y))
    (logged,) = trainer(ood).test(model, loader(x, y))
    predicted = nn.functional.interpolate(model(x), 4, mode="trilinear").argmax(1)
    expected = aurc(ood.scores["id"]["combined"], (predicted != y).float().mean((1, 2, 3)))
    assert logged["ood_test/id/combined/aurc"] == pytest.approx(float(expected))


def test_a_pixel_of_no_class_is_named():
    x, y = torch.randn(20, 3, 8, 8), torch.randint(4, (20, 8, 8))
    model = Wrapper(lambda m, x: m.conv(x), conv=nn.Conv2d(3, 4, 1))
    y[17, 2, 3] = 7
    with pytest.raises(ValueError, match="one reads as 7"):
        trainer(OODCallback(reference_data=loader(x[:9], y[:9]))).test(model, loader(x, y))


def test_each_image_is_judged_by_its_views_beside_its_pixels():
    def scenes(count):
        x = nn.functional.interpolate(torch.rand(count, 3, 2, 2), 8, mode="bilinear")
        return x, x.argmax(1)

    def u_net(m, x):
        fine = m.first(x)
        coarse = nn.functional.interpolate(m.down(fine), scale_factor=2)
        return m.last(torch.cat([fine, coarse], 1).relu())

    layers = {"first": nn.Conv2d(3, 6, 1), "down": nn.Conv2d(6, 6, 2, 2)}
    model, (x, y) = Wrapper(u_net, **layers, last=nn.Conv2d(12, 3, 1)), scenes(200)
    data = {"reference_data": loader(*scenes(300)), "calibration_data": loader(*scenes(300))}
    ood = OODCallback(ood_data={"bytes": 255 * x}, **data)
    (logged,) = trainer(ood).test(model, loader(x, y))
    assert logged["ood_test/bytes/flagged"] == 1
    assert logged["ood_test/id/flagged"] == pytest.approx(0.05, abs=0.04)
    assert logged["ood_test/bytes/shift/auroc"] == 1
    assert logged["ood_test/bytes/combined_per_image/auroc"] == 1
    assert logged["ood_test/bytes/max_logit/auroc"] < 0.5
    assert {"shift_input", "shift_first", "shift_down"} <= ood.scores["id"].keys()
    flagged = ood.suite.is_ood(logits=model(x))
    assert flagged.float().mean() == pytest.approx(0.05, abs=0.04)


def test_a_detector_on_features_reads_the_named_layer_of_each_image():
    layers = nn.Conv2d(3, 6, 1), nn.ReLU(), nn.Conv2d(6, 4, 1)
    model = Wrapper(lambda m, x: m.net(x), net=nn.Sequential(*layers))
    x, y = torch.randn(60, 3, 4, 4), torch.randint(4, (60, 4, 4))
    ood = OODCallback(["knn"], layer="net.1", reference_data=loader(x[:40], y[:40]))
    trainer(ood).test(model, loader(x[40:], y[40:]))
    features = model.net[:2](x).mean((2, 3))
    expected = DetectorSuite(["knn"]).fit(features[:40]).score(features[40:])
    assert_close(ood.scores["id"]["knn"], expected["knn"])
