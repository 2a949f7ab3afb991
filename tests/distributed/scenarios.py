"""What `test_ranks.py` runs on each rank. Each scenario returns what it found."""

import logging
import os
import traceback
import warnings

import numpy as np
import torch
import torch.distributed as dist
from lightning.fabric import Fabric
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import (
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    SubsetRandomSampler,
)

from lightning_ood import OODAUROC, DetectorSuite, GuardedModel, OODCallback, distributed
from lightning_ood.detectors import KNN, MSP
from tests import support
from tests.detectors.samples import NearestMean
from tests.metrics.cases import CASES, IS_OOD, ROWS, SCORES
from tests.support import CHECKED, FAR, TEST, TRAIN, VAL, Model, blobs, loader

WORLD, DEVICES = (int(os.environ.get(name, 1)) for name in ("WORLD_SIZE", "LOCAL_WORLD_SIZE"))
NODES = WORLD // DEVICES
TRAINING, VALIDATION = loader(*TRAIN), loader(*VAL)


def trainer(*callbacks, **options):
    return support.trainer(*callbacks, devices=DEVICES, num_nodes=NODES, strategy="ddp", **options)


class Stream(IterableDataset):
    def __init__(self, data, sharded):
        self.rows, self.sharded = list(zip(*data, strict=True)), sharded

    def __iter__(self):
        return iter(self.rows[dist.get_rank() :: WORLD] if self.sharded else self.rows)


def evaluate(test, train=TRAINING, val=VALIDATION, stage="test", callback=(), **options):
    ood = OODCallback(
        reference_data=train,
        calibration_data=val,
        ood_data={"far": loader(FAR), "one": loader(FAR[:1])},
        **dict(callback),
    )
    model, fitter = Model(), trainer(ood, **options)
    model.allow_zero_length_dataloader_with_multiple_devices = True
    getattr(fitter, stage)(model, test, **({"verbose": False} if stage == "test" else {}))
    return {"scores": ood.scores, "p_values": ood.p_values, "logged": dict(fitter.callback_metrics)}


def first(rows):
    return [part[:rows] for part in TEST]


def streams(sharded, rows=77):
    return evaluate(*(DataLoader(Stream(data, sharded), 8) for data in (first(rows), TRAIN, VAL)))


def own_shards():
    """Two rows on three ranks leave one without a batch."""
    sampler = range(dist.get_rank(), 2, WORLD)
    return evaluate(loader(*TEST, sampler=sampler), use_distributed_sampler=False) | {"logged": {}}


class Augmented(Dataset):
    """With a generator of its own, so that no row loads the same twice."""

    def __init__(self, x, y):
        self.x, self.y, self.random = x, y, np.random.default_rng(dist.get_rank())

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index] + 0.1 * self.random.random(8, np.float32), int(self.y[index])


def augmented(sharded):
    """How many rows the fit has, of 198."""
    share = slice(dist.get_rank(), 198, WORLD) if sharded else slice(198)
    train = DataLoader(Augmented(*(part[share] for part in TRAIN)), 32)
    ood = OODCallback(["knn"], reference_data=train)
    trainer(ood).test(Model(), loader(*TEST), verbose=False)
    return len(ood.suite.detectors["knn"].points)


def ood_label():
    labels = TEST[1].index_fill(0, torch.tensor([0, 5, 76]), -1)
    return evaluate(loader(TEST[0], labels), callback={"ood_label": -1})


def sampled(form):
    """A third of the rows, of which the last class has three."""
    x, y = TRAIN
    kept = (y != 2) | (y.eq(2).cumsum(0) <= 3)
    rows, own = (x[kept], y[kept]), slice(dist.get_rank(), None, WORLD)
    train = {
        "copies": lambda: loader(*rows, batch_size=5 * WORLD),
        "shards": lambda: loader(*(part[own] for part in rows)),
        "sampler": lambda: loader(*rows, sampler=range(len(rows[0]))[own]),
        "stream": lambda: DataLoader(Stream(rows, False), 8),
        "batches": lambda: list(loader(*rows, batch_size=4)),
    }[form]()
    options = {"detectors": ["mahalanobis", KNN(bank_size=20)], "max_reference_rows": 50}
    return evaluate(loader(*TEST), train, callback=options)


def share_of_the_work():
    def forward(module, batch):
        rows.append(len(batch[0]))
        return module(batch[0])

    rows = []
    evaluate(loader(*first(3)), loader(*TRAIN, batch_size=2), callback={"forward": forward})
    return sum(rows)


def training():
    """BatchNorm's buffers differ between ranks, and the best checkpoint is not the last."""
    best, ood = ModelCheckpoint("run", monitor="epoch"), OODCallback(CHECKED, every_n_epochs=1)
    model, plain = Model(), Model()
    for each, callbacks in ((plain, []), (model, [ood, best])):
        torch.manual_seed(0)
        trainer(*callbacks, enable_checkpointing=bool(callbacks)).fit(
            each, loader(*TRAIN), loader(*VAL)
        )
    found = {"last": ood.scores["id"], "weights": model.state_dict(), "plain": plain.state_dict()}
    later, model = OODCallback(), Model()
    trainer(later).test(model, loader(*TEST), ckpt_path=best.best_model_path, verbose=False)
    return found | {"best": later.scores["id"], "best_weights": model.state_dict()}


def failure(rows):
    """Only the last rank fails, on a batch of `rows`: 1 in the reference pass, 2 in the test."""

    def get_labels(batch):
        if dist.get_rank() == WORLD - 1 and len(batch[0]) == rows:
            raise OSError("only here")
        return batch[1]

    train = loader(*(part[: 33 * WORLD] for part in TRAIN))
    try:
        evaluate(loader(*TEST, batch_size=2), train, train, callback={"get_labels": get_labels})
    except Exception as error:
        return str(error)
    return "no error"


def metrics():
    """The last rank of several never updates."""
    active, found = max(1, WORLD - 1), {}
    for name, case in CASES.items():
        metric = case.make()
        if dist.get_rank() < active:
            metric.update(*case.arguments(torch.arange(dist.get_rank(), ROWS, active)))
        found[name] = metric.compute(), metric.compute()
    return found


def groups():
    """Rank 0 is a group of its own, and the others' group is not numbered as they are."""
    group, _ = dist.new_subgroups_by_enumeration([[0], [*range(1, WORLD)]][:WORLD])
    place, size = dist.get_rank(group), dist.get_world_size(group)
    metric = OODAUROC(process_group=group)
    metric.update(SCORES[place::size], IS_OOD[place::size])
    with distributed.among(group), torch.inference_mode():
        found = guarded(Model().net, TRAINING, VALIDATION, loader(*TEST))
    return found | {"auroc": metric.compute()}


def failure_in_a_merge():
    """One rank's value cannot be sent, and then one's cannot be joined."""
    last, messages = dist.get_rank() == WORLD - 1, []
    for odd in (lambda: None, "text"):
        try:
            distributed.reduced(odd if last else 1, lambda ours, theirs: ours + theirs)
        except Exception as error:
            messages.append(str(error))
    return messages, distributed.reduced(dist.get_rank() or None, max)


def one_device_afterwards():
    """As Lightning advises for testing, but with the process group still open."""
    if dist.get_rank():
        return None
    ood = OODCallback(reference_data=TRAINING, calibration_data=VALIDATION)
    support.trainer(ood, devices=1).test(Model(), loader(*TEST), verbose=False)
    return ood.scores["id"]


def persistent_metric():
    metric, restored = OODAUROC(), OODAUROC()
    metric.update(SCORES[dist.get_rank() :: WORLD], IS_OOD[dist.get_rank() :: WORLD])
    for each in (metric, restored):
        each.persistent(True)
    with metric.sync_context():
        restored.load_state_dict(metric.state_dict())
    with restored.sync_context():
        return sum(map(len, restored.scores))


def suite_alone():
    suite, active = DetectorSuite([KNN(bank_size=50), "gmm"]), max(1, WORLD - 1)
    if dist.get_rank() < active:
        suite.update(*(part[dist.get_rank() :: active] for part in TRAIN))
    return suite.fit(across_ranks=True).score(FAR)


def guarded(model, train, val, test):
    guard = GuardedModel.fit(model, train, val)
    report = guard.evaluate(test, {"far": FAR, "one": FAR[:1]})
    served = guard(FAR).p_value
    return {"scores": report.scores, "p_values": report.p_values, "served": served}


def plain_ddp():
    """Each rank's BatchNorm has drifted from rank 0's, as training leaves it."""
    model = torch.nn.parallel.DistributedDataParallel(Model().net)
    model.module[1].running_mean += dist.get_rank()
    loaders = [TRAINING, VALIDATION, loader(*TEST)]
    return guarded(
        model,
        *(
            DataLoader(each.dataset, 32, sampler=DistributedSampler(each.dataset))
            for each in loaders
        ),
    )


def fabric(precision="32-true"):
    runner = Fabric(
        accelerator="cpu", strategy="ddp", devices=DEVICES, num_nodes=NODES, precision=precision
    )
    runner.launch()
    loaders = runner.setup_dataloaders(loader(*TRAIN, shuffle=True), VALIDATION, loader(*TEST))
    return guarded(runner.setup(Model().net), *loaders)


EXACT = {
    "uneven": lambda: evaluate(loader(*TEST)),
    "five_rows": lambda: evaluate(loader(*first(5))),
    "fewer_rows_than_ranks": lambda: evaluate(loader(*first(2))),
    "shuffled": lambda: evaluate(
        loader(*TEST, shuffle=True), loader(*TRAIN, shuffle=True, drop_last=True)
    ),
    "subset": lambda: evaluate(
        *(loader(*data, sampler=SubsetRandomSampler(range(9, 70))) for data in (TEST, TRAIN))
    ),
    "no_sampler": lambda: evaluate(loader(*TEST), use_distributed_sampler=False),
    "own_shards": own_shards,
    "unsharded_stream": lambda: streams(False),
    "sharded_stream": lambda: streams(True),
    "rank_without_rows": lambda: streams(True, 1),
    "predict": lambda: evaluate([loader(*TEST), loader(FAR)], stage="predict"),
    "ood_label": ood_label,
    "detectors": lambda: evaluate(
        loader(*TEST),
        callback={
            "detectors": [KNN(bank_size=50), NearestMean(), MSP(fit_temperature=True), "she"]
        },
    ),
    "tuned_by_class": lambda: evaluate(
        loader(*TEST),
        val=loader(*blobs(400, 5)),
        callback={"tuning_data": loader(FAR[:21] / 2), "per_class": True, "confidence": 0.8},
    ),
    "sampled_copies": lambda: sampled("copies"),
    "sampled_shards": lambda: sampled("shards"),
    "sampled_by_rank": lambda: sampled("sampler"),
    "sampled_stream": lambda: sampled("stream"),
    "sampled_batches": lambda: sampled("batches"),
    "groups": groups,
    "suite_alone": suite_alone,
    "plain_ddp": plain_ddp,
    "fabric": fabric,
}
OTHERS = {
    "augmented_shards": lambda: augmented(True),
    "augmented_copies": lambda: augmented(False),
    "fabric_mixed": lambda: fabric("bf16-mixed"),
    "mixed": lambda: evaluate(loader(*TEST), precision="bf16-mixed"),
    "limited": lambda: evaluate(loader(*TEST, batch_size=4), limit_test_batches=2),
    "share": share_of_the_work,
    "training": training,
    "failure_in_a_pass": lambda: failure(1),
    "failure_in_the_loop": lambda: failure(2),
    "failure_in_a_merge": failure_in_a_merge,
    "metrics": metrics,
    "one_device": one_device_afterwards,
    "persistent": persistent_metric,
}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    results = {}
    for name, scenario in (EXACT | OTHERS).items():
        try:
            results[name] = scenario()
        except Exception:  # Errors reach every rank, so the next scenario starts in step.
            results[name] = RuntimeError(traceback.format_exc())
    torch.save(results, f"{dist.get_rank()}.pt")
    dist.barrier()
    dist.destroy_process_group()
