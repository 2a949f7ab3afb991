"""The guard beside the bare model: eagerly and in ONNX Runtime, and the size of its file."""

import statistics
import tempfile
from functools import partial
from pathlib import Path

import onnxruntime
import timm
import torch
import torchvision
from torch.utils.data import TensorDataset

from lightning_ood import GuardedModel
from tests.benchmarks.speed.timing import clock, duration, row

COLUMNS = ["Network", "Work", "Guard", "Model alone", "Ratio", "Target"]
NETWORKS = {
    "ResNet-18": torchvision.models.resnet18,
    "ResNet-50": torchvision.models.resnet50,
    "ViT-S/16": partial(timm.create_model, "vit_small_patch16_224", dynamic_img_size=True),
}


def guard_of(model):
    """Small images give a suite of the same size sooner: 1,000 classes, and full banks."""

    def images(rows):
        return TensorDataset(torch.randn(rows, 3, 32, 32), torch.arange(rows) % 1000)

    return GuardedModel.fit(model.eval(), images(5000), images(2000), task="multiclass")


def in_onnx_runtime(module, path, device):
    x, axes = torch.randn(2, 3, 224, 224, device=device), {0: torch.export.Dim("rows")}
    shapes = ((axes,),) if isinstance(module, GuardedModel) else (axes,)
    torch.onnx.export(module, (x,), path, dynamo=True, dynamic_shapes=shapes, verbose=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Otherwise each session's idle threads would take the processor from the other's.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(path, options)
    return lambda x: session.run(None, {session.get_inputs()[0].name: x.cpu().numpy()})


def paired(ours, theirs, x, seconds=8):
    """Both median times, and the median ratio of runs that follow each other."""

    def timed(call):
        started = clock()
        call(x)
        return clock() - started

    pairs, deadline = [], clock() + seconds
    while clock() < deadline or len(pairs) < 8:
        pairs.append((timed(ours), timed(theirs)))
    own, other = map(statistics.median, zip(*pairs[1:], strict=True))
    return duration(own), duration(other), statistics.median(a / b for a, b in pairs[1:])


def run(device):
    """Serving, with 1,000 classes"""
    for name, make in NETWORKS.items():
        guard = guard_of(model := make().to(device))
        with tempfile.TemporaryDirectory() as folder:
            guard.suite.save(path := Path(folder, "ood.safetensors"))
            sizes = path.stat().st_size, sum(each.nbytes for each in model.state_dict().values())
            row(
                name,
                "File",
                *(f"{size / 1e6:.0f} MB" for size in sizes),
                f"{sizes[0] / sizes[1]:.2f}x",
                "",
            )
            served = [
                in_onnx_runtime(each, Path(folder, f"{place}.onnx"), device)
                for place, each in enumerate((guard, model))
            ]
        for way, calls in {"eagerly": (guard, model), "ONNX Runtime": served}.items():
            for count, target in ((1, 1.1), (32, 1.05)):
                *times, ratio = paired(*calls, torch.randn(count, 3, 224, 224, device=device))
                verdict = f"{target}x{'' if ratio < target else ', **missed**'}"
                row(name, f"{count} x 224 px, {way}", *times, f"{ratio:.3f}x", verdict)
