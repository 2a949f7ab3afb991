"""The detectors that run the model, and OpenMax, from a loader of images to their scores."""

from functools import partial

import torch
from torch import nn
from torchvision.models import resnet18

from lightning_ood import GuardedModel
from lightning_ood.detectors import AdaSCALE
from tests.benchmarks.peers import gram_on_all_rows, openmax_on_every_class, probing_pairs
from tests.benchmarks.speed.timing import fastest, ranked_alike, rounded, row

COLUMNS = [
    *("Detector", "Ours, s", "pytorch-ood, s", "Ratio", "Passes alone, s", "Over those"),
    *("Target", "Our peak MB", "Agreement"),
]
ROWS, BATCH, CLASSES = 1024, 64, 10


def _network(device):
    """A quarter-width ResNet-18 for small images, as a sequence of stages and then the rest."""
    block, stages = type(resnet18().layer1[0]), []
    for before, after in ((16, 16), (16, 32), (32, 64), (64, 128)):
        stride, shortcut = after // before, None
        if stride > 1:
            shortcut = nn.Sequential(nn.Conv2d(before, after, 1, stride), nn.BatchNorm2d(after))
        stages.append(nn.Sequential(block(before, after, stride, shortcut), block(after, after)))
    stem = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU())
    rest = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, CLASSES))
    return nn.Sequential(stem, *stages, rest).to(device)


@torch.enable_grad()
def _train(model, batches):
    """Briefly, so that the logits and gradients are not those of random weights."""
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for x, y in batches * 2:
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()
    model.eval()[-1][-1].weight.data /= 4  # The peer's NAC takes no probability below 1e-12.


def _passes(name, model, x):
    """Those that the method cannot do without."""
    if name not in ("odin", "adascale", "nac"):
        return model(x)
    with torch.enable_grad():
        start = (model[0](x).detach() if name == "nac" else x.clone()).requires_grad_()
        torch.autograd.grad(model[name == "nac" :](start).amax(1).sum(), start)
    return None if name == "nac" else model(x)


def run(device):
    """Detectors that run the model"""
    y = torch.arange(2 * ROWS, device=device) % CLASSES
    x = (
        torch.randn(2 * ROWS, 3, 32, 32, device=device)
        + torch.randn(CLASSES, 3, 1, 1).to(device)[y]
    )
    train = list(zip(x[:ROWS].split(BATCH), y[:ROWS].split(BATCH), strict=True))
    new = (x[ROWS:] * torch.linspace(0.8, 1.3, ROWS).to(x)[:, None, None, None]).split(BATCH)
    _train(model := _network(device), train)

    def reference(detector):
        # One that learns nothing from the rows needs just a few, and the peer's gets none.
        return train if detector.statistics() else [(x[:4], y[:4])]

    def guard_of(detector):
        return GuardedModel.fit(model, reference(detector), x[-20:], [detector], task="multiclass")

    def ours(detector):
        return guard_of(detector).evaluate(list(new)).scores["id"]["combined"]

    def theirs(fit):
        score = fit(train)
        return torch.cat([score(batch).detach() for batch in new])

    def bare(name, detector):
        for batch in (*(inputs for inputs, _ in reference(detector)), *new):
            _passes(name, model, batch)

    for name, (detector, fit) in (
        probing_pairs(model, ROWS) | {"adascale": (AdaSCALE(), None)}
    ).items():
        calls = {"ours": partial(ours, detector), "bare": partial(bare, name, detector)}
        found = fastest(calls | ({"theirs": partial(theirs, fit)} if fit else {}), 0, least=2)
        own, peer, agreement = found["ours"], found.get("theirs"), ""
        ratio, over_bare = peer and peer.seconds / own.seconds, own.seconds / found["bare"].seconds
        if name == "gram":  # The peer's depends on the rows that it holds out at random.
            usual = guard_of(detector).suite.detectors[name].usual
            peer = peer._replace(result=theirs(partial(gram_on_all_rows, model, usual=usual)))
        if name == "openmax":
            peer = peer._replace(result=theirs(partial(openmax_on_every_class, model)))
        if peer:
            agreement = ranked_alike(own.result, peer.result)
        row(
            f"`{name}`",
            rounded(own.seconds),
            *((rounded(peer.seconds), f"{rounded(ratio)}x") if peer else ("", "")),
            *(rounded(found["bare"].seconds), f"{rounded(over_bare)}x"),
            "met" if (peer and ratio >= 2) or over_bare <= 1.3 else "**missed**",
            f"{own.megabytes:,.0f}",
            agreement,
        )
