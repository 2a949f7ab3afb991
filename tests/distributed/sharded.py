"""What `test_sharded.py` runs on each rank: `python -m tests.distributed.sharded`.

A scenario returns its results with the whole weights that they are for, so that the test can hold
them against a plain model in one process.
"""

import gc
import logging
import os
import sys
import traceback
import warnings
from pathlib import Path

import lightning as L
import torch
import torch.distributed as dist
from lightning.fabric import strategies as fabrics
from lightning.pytorch import strategies
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel, StateDictType, fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader, IterableDataset

from lightning_ood import GuardedModel, OODCallback
from lightning_ood.private import KNOWS_DTENSORS
from tests import support
from tests.support import CHECKED, FAR, TEST, TRAIN, VAL, Steps, loader

CPU = torch.device("cpu")
OOD = {"far": loader(FAR), "one": loader(FAR[:1])}


class Block(nn.Sequential):
    def __init__(self, inputs):
        super().__init__(nn.Linear(inputs, 24), nn.Tanh(), nn.Linear(24, 15), nn.LayerNorm(15))


def network():
    """Few of its weights divide evenly between ranks."""
    torch.manual_seed(0)
    return nn.Sequential(Block(8), Block(15), nn.Dropout(0.2), nn.Linear(15, 3))


def parallelised(net, mesh):
    if mesh["tensor_parallel"].size() > 1:
        plan = {  # One block passes on plain parts, and the other DTensors.
            "0.0": ColwiseParallel(),
            "0.2": RowwiseParallel(),
            "1.0": ColwiseParallel(use_local_output=False),
            "1.2": RowwiseParallel(input_layouts=Shard(-1)),
            "3": ColwiseParallel(output_layouts=Replicate()),
        }
        for name, style in plan.items():  # torch 2.6 misreads a plan with nested names.
            parallelize_module(net.get_submodule(name), mesh["tensor_parallel"], style)
    for part in (net[0], net[1], net) if mesh["data_parallel"].size() > 1 else ():
        fully_shard(part, mesh=mesh["data_parallel"])
    return net


class Module(Steps, L.LightningModule):
    def __init__(self):
        super().__init__(network())
        self.is_parallel = False

    def configure_model(self):
        if self.device_mesh is not None and not self.is_parallel:
            self.net, self.is_parallel = parallelised(self.net, self.device_mesh), True


class OnCPU(strategies.FSDPStrategy):
    """Lightning's own asks for a GPU."""

    def _setup_model(self, model):
        return wrapped(model, **self.kwargs, mixed_precision=self.mixed_precision_config)


def without_offloading(module, **_):
    """Lightning offloads a full state dict to the CPU, which crashes FSDP1 if it is there."""
    return FullyShardedDataParallel.state_dict_type(module, StateDictType.FULL_STATE_DICT)


class FabricOnCPU(fabrics.FSDPStrategy):
    def setup_module(self, module):
        return wrapped(module, **self._fsdp_kwargs)


def wrapped(model, **options):
    return FullyShardedDataParallel(model, device_id=CPU, **options)


class Form:
    """A way to shard. `plain` is one process, and `both` has tensor parallelism under FSDP2."""

    def __init__(self, name, rank=0, world=1):
        self.name, self.world, self.peers = name, world, 2 if name in ("tensor", "both") else 1
        self.sizes = {"data_parallel_size": world // self.peers, "tensor_parallel_size": self.peers}
        self.share, self.is_last = rank // self.peers, rank == world - 1

    def trainer(self, *callbacks, folders=True, **options):
        options = {"enable_checkpointing": False, "default_root_dir": self.name} | options
        if self.name == "plain":
            return support.trainer(*callbacks, **options)
        if self.name == "fsdp1":
            kind = "sharded" if folders else "full"
            strategy = OnCPU(auto_wrap_policy={Block}, state_dict_type=kind)
        else:
            strategy = strategies.ModelParallelStrategy(
                **self.sizes, save_distributed_checkpoint=folders
            )
        return support.trainer(*callbacks, devices=self.world, strategy=strategy, **options)

    def fabric(self):
        if self.name == "fsdp1":
            strategy = FabricOnCPU(auto_wrap_policy={Block})
        else:
            strategy = fabrics.ModelParallelStrategy(parallelised, **self.sizes)
        fabric = L.Fabric(accelerator="cpu", strategy=strategy, devices=self.world)
        fabric.launch()
        return fabric


class Stream(IterableDataset):
    def __init__(self, data, share):
        self.rows = list(zip(*data, strict=True))[share]

    def __iter__(self):
        return iter(self.rows)


def whole(model):
    found = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
    box = [{name: each.to(CPU, copy=True) for name, each in found.items()}]
    dist.broadcast_object_list(box)
    return box[0]


def results(ood):
    return {"scores": ood.scores, "p_values": ood.p_values}


def evaluate(form, test=None, stage="test", model=None, trainer=(), **options):
    data = {"reference_data": loader(*TRAIN), "calibration_data": loader(*VAL), "ood_data": OOD}
    ood = OODCallback(**data | {"detectors": CHECKED} | options, dirpath=form.name)
    runner = form.trainer(ood, **dict(trainer))
    quiet = {"verbose": False} if stage != "predict" else {}
    getattr(runner, stage)(model or Module(), loader(*TEST) if test is None else test, **quiet)
    return results(ood)


def lopsided(form):
    """One rank has all the reference and calibration rows, and the others none.

    Rows are then numbered otherwise than in one process, so `combined` learns from other ones.
    """
    share = slice(None) if form.share == form.world // form.peers - 1 else slice(0)
    train, val = (DataLoader(Stream(data, share), 32) for data in (TRAIN, VAL))
    found = evaluate(form, reference_data=train, calibration_data=val)["scores"]
    scores = {data: {name: each[name] for name in CHECKED} for data, each in found.items()}
    return {"scores": scores, "p_values": {}}


class Twice(Module):
    """Its steps cannot be followed, so the callback runs the model again."""

    def test_step(self, batch, batch_idx):
        self(batch[0])
        self(batch[0])


class Asking(Module):
    """Under FSDP1, the fit is then made inside the root's forward pass."""

    def test_step(self, batch, batch_idx):
        self(batch[0])
        assert len(self.trainer.callbacks[0].batch_scores()["combined"]) == len(batch[0])


class Inner(Module):
    """Its step calls one sharded module after another."""

    forward = L.LightningModule.forward

    def configure_model(self):
        if self.device_mesh is not None:
            for part in self.net[0], self.net[1], self.net[3]:
                fully_shard(part, mesh=self.device_mesh["data_parallel"])

    def test_step(self, batch, batch_idx):
        x = batch[0]
        for part in self.net:
            x = part(x)


def inference_mode(form):
    """As under NCCL, where Lightning makes an exception only for FSDP1."""
    loops = sys.modules["lightning.pytorch.loops.utilities"]
    usual, loops._distributed_is_initialized = loops._distributed_is_initialized, lambda: False

    class Checking(Twice):
        def on_test_start(self):
            assert torch.is_inference_mode_enabled()

    try:
        return evaluate(form, model=Checking())
    finally:
        loops._distributed_is_initialized = usual


def training(form, folders=True, **options):
    """The best checkpoint is the first."""
    folder, found = f"{form.name}/run{folders}", {}
    best = ModelCheckpoint(folder, monitor="epoch", save_last=not folders)
    ood = OODCallback(CHECKED, ood_data=OOD, every_n_epochs=1 if folders else None)
    for name, callbacks in (("plain", []), ("weights", [ood, best])):
        runner = form.trainer(
            *callbacks, folders=folders, enable_checkpointing=bool(callbacks), **options
        )
        runner.fit(Module(), loader(*TRAIN, batch_size=64), loader(*VAL))
        found["held"] = sum(map(holds_whole_weights, runner.strategy.model.modules()))
        found[name] = whole(runner.strategy.model)
    runner.save_checkpoint(f"{folder}/by_hand.ckpt")
    found |= {"last": results(ood), "files": sorted(os.listdir(folder))}
    found["saved"] = Path(folder, "ood.safetensors").read_bytes()
    runner = form.trainer(later := OODCallback(ood_data=OOD), folders=folders)
    runner.test(Module(), loader(*TEST), ckpt_path=best.best_model_path, verbose=False)
    return found | {"best": results(later), "best_weights": whole(runner.strategy.model)}


def holds_whole_weights(module):
    if isinstance(module, FSDPModule):
        return not all(hasattr(each, "full_tensor") for each in module.parameters())
    handle = vars(module).get("_handle")
    return handle is not None and not handle.needs_unshard()


def message_of(work):
    try:
        work()
    except Exception as error:
        return str(error)
    return "no error"


def failures(form):
    """Only the last rank fails."""

    def fail(when):
        if form.is_last and when:
            raise OSError("only here")

    def labels_failing_at(rows):
        return lambda batch: fail(len(batch[0]) == rows) or batch[1]

    model, few = Module(), loader(*(part[:1] for part in TRAIN), batch_size=1)
    model.net[2].register_forward_hook(lambda _, __, x: fail(len(x) == 5))
    train, quick = loader(*TRAIN, batch_size=5), {"calibration_data": few, "ood_data": {}}
    return [
        message_of(lambda options=options: evaluate(form, **quick | options))
        for options in (
            {"reference_data": train, "get_labels": labels_failing_at(5)},
            {"reference_data": train, "model": model},
            {"test": loader(*TEST, batch_size=2), "get_labels": labels_failing_at(2)},
        )
    ]


def refusals(form):
    def differently(module, batch):
        return module.net[: 1 + form.share](batch[0])

    class Odd(Module):
        """A view has the shape of no parallel layer's result."""

        def __init__(self):
            super().__init__()
            self.net[0][1] = nn.Sequential(nn.Unflatten(1, (-1, 2)), nn.Tanh(), nn.Flatten())

    uneven = loader(*(part[: 32 * (1 + form.share)] for part in TEST))
    noisy = [(TRAIN[0] + dist.get_rank() % 2, TRAIN[1])]
    cases = {
        "uneven": {"test": uneven, "trainer": {"use_distributed_sampler": False}},
        "modules": {"forward": differently},
    }
    if form.peers > 1:
        cases = {
            "batches": {"reference_data": noisy},
            "dropout": {"mc_dropout": 2},
            "split": {"model": Odd(), "views": ["net.0.1.1"], "detectors": None},
        }
    model, cases["gradients"] = Module(), {"detectors": ["odin"]}
    cases["stray"] = {"model": model, "get_labels": lambda batch: model(batch[0]).argmax(1)}
    return {name: message_of(lambda o=o: evaluate(form, **o)) for name, o in cases.items()}


def guarded(model, train, val, test):
    guard = GuardedModel.fit(model, train, val, CHECKED)
    report = guard.evaluate(test, OOD)
    with torch.no_grad():
        served = guard(FAR).p_value
    return results(report) | {"served": served}


def fabric(form):
    if form.name == "plain":
        return plain_torch(form)
    runner = form.fabric()
    loaders = runner.setup_dataloaders(loader(*TRAIN, shuffle=True), loader(*VAL), loader(*TEST))
    return guarded(runner.setup(network()), *loaders)


def plain_torch(form):
    if form.name == "fsdp1":
        model = wrapped(network(), use_orig_params=True)
    elif form.name == "plain":
        model = network()
    else:
        names = "data_parallel", "tensor_parallel"
        mesh = dist.init_device_mesh("cpu", tuple(form.sizes.values()), mesh_dim_names=names)
        model = parallelised(network(), mesh)
    return guarded(model, loader(*TRAIN), loader(*VAL), loader(*TEST))


def too_old(form):
    try:
        evaluate(form)
    except ValueError as error:
        return str(error)


VIEWS = ["input", "net.0.1", "net.1.1", "net.1"]
EXACT = {
    "uneven": lambda form: evaluate(form, detectors=None),
    "lopsided": lopsided,
    "one_batch": lambda form: evaluate(
        form, loader(*(part[:1] for part in TEST)), "validate", reference_data=[TRAIN]
    ),
    "predict": lambda form: evaluate(form, stage="predict"),
    "sampled": lambda form: evaluate(form, max_reference_rows=51),
    "views": lambda form: evaluate(form, detectors=None, views=VIEWS),
    "asking": lambda form: evaluate(form, model=Asking()),
    "inner": lambda form: evaluate(form, model=Inner()),
    "inference_mode": inference_mode,
    "fabric": fabric,
    "plain_torch": plain_torch,
}
OTHERS = {
    "dropout": lambda form: evaluate(form, mc_dropout=3, detectors=["mutual_information"]),
    "mixed": lambda form: evaluate(form, trainer={"precision": "bf16-mixed"}),
    "training": training,
    "training_to_files": lambda form: training(form, False, num_sanity_val_steps=0),
    "failures": failures,
    "refusals": refusals,
}
PLAN = {
    "fsdp2": {*EXACT, *OTHERS} - {"views", "training", "mixed", "asking"},
    "fsdp1": {*EXACT, *OTHERS}
    - {"views", "inference_mode", "sampled", "predict", "dropout", "refusals", "uneven"},
    "tensor": {"views", "refusals", "plain_torch"},
    "both": {"lopsided", "training", "failures", "plain_torch"},
}
if os.environ.get("ALL_SHARDED_SCENARIOS"):  # They take over twice as long.
    PLAN = {form: {*EXACT, *OTHERS} for form in PLAN}
    for form in ("tensor", "both"):
        PLAN[form].remove("dropout")
    PLAN["fsdp1"].remove("inference_mode")
RUN = PLAN
if not KNOWS_DTENSORS:
    OTHERS["too_old"] = too_old
    RUN = {"fsdp1": PLAN["fsdp1"], "fsdp2": {"too_old"}, "tensor": {"too_old"}, "both": set()}


def run(rank, world, port, forms):
    place = dict.fromkeys(("RANK", "LOCAL_RANK"), rank)
    place |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), world)
    place |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "TORCHELASTIC_RUN_ID": "test"}
    os.environ.update({name: str(value) for name, value in place.items()})
    for form in (Form(name, rank, world) for name in forms):
        found = {}
        for name in (each for each in EXACT | OTHERS if each in RUN[form.name]):
            try:
                found[name] = (EXACT | OTHERS)[name](form)
            except Exception:  # Errors reach every rank, so the next scenario starts in step.
                found[name] = RuntimeError(traceback.format_exc())
        torch.save(found, f"{form.name}-{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    for package in (strategies, fabrics):
        package.fsdp._get_full_state_dict_context = without_offloading
    evaluate(Form("plain"), detectors=None)  # Forks then share all that is imported on first use.
    gc.freeze()
    for world, forms in ((2, ["fsdp2", "fsdp1", "tensor"]), (4, ["both"])):
        arguments = world, support.free_port(), forms
        if any(RUN[form] for form in forms):
            torch.multiprocessing.start_processes(run, arguments, world, start_method="fork")
