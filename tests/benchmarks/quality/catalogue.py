"""The scenarios. None of them had a say in the choice of the default detectors."""

from collections.abc import Callable
from pathlib import Path

import torch

from tests.benchmarks.quality import electricity, networks, tables, texts
from tests.benchmarks.quality.images import images
from tests.benchmarks.quality.scenario import Data, Scenario
from tests.benchmarks.quality.training import probed, trained


def cifar6_vgg(folder: Path) -> Scenario:
    data = images(folder, "cifar10", [0, 1, 2, 5, 6, 7], ["textures", "fashion"], 700, 4200)
    return _from_scratch(networks.vgg, data, epochs=8)


def cifar40_resnet50(folder: Path) -> Scenario:
    import timm

    data = images(folder, "cifar100", torch.randperm(100)[:40], ["textures", "fashion"], 500, 2700)
    body = timm.create_model("resnet50.a1_in1k", pretrained=True, num_classes=0)
    return probed(networks.ResNetProbe(body, data.inputs["train"], size=64), data)


def fashion7_mobilenet(folder: Path) -> Scenario:
    data = images(folder, "fashion", [0, 1, 2, 3, 7, 8, 9], ["mnist", "textures"], 1000, 8000)
    return _from_scratch(networks.mobilenet, data, epochs=4, smoothing=0.1)


def fashion5_mixer(folder: Path) -> Scenario:
    data = images(folder, "fashion", [1, 4, 5, 6, 7], ["mnist", "cifar100"], 1000, 8000)
    return _from_scratch(networks.mixer, data, epochs=4)


def mnist7_vit(folder: Path) -> Scenario:
    data = images(folder, "mnist", [0, 1, 3, 4, 5, 6, 7], ["fashion", "textures"], 1000, 8000)
    return _from_scratch(networks.vit, data, epochs=5)


def clinc60_gru(folder: Path) -> Scenario:
    data = texts.requests(folder, intents=60, held_out=900, most=6000)
    vocabulary = texts.Vocabulary(data.inputs["train"])
    network = networks.WordGRU(len(vocabulary), data.outputs)
    return trained(network, data.map(vocabulary), epochs=10, rate=1e-2)


def clinc20_e5(folder: Path) -> Scenario:
    from transformers import AutoModel, AutoTokenizer

    name = "intfloat/e5-small-v2"
    tokenizer = AutoTokenizer.from_pretrained(name)
    data = texts.requests(folder, intents=20, held_out=500, most=1600)
    data = data.map(lambda each: texts.tokenized(tokenizer, [f"query: {text}" for text in each]))
    return probed(networks.EncoderProbe(AutoModel.from_pretrained(name)), data)


def price_temporal_cnn(folder: Path) -> Scenario:
    return _from_scratch(networks.temporal_cnn, electricity.price_windows(folder), epochs=12)


def demand_lstm(folder: Path) -> Scenario:
    return _from_scratch(networks.Forecaster, electricity.demand_windows(folder), epochs=12)


def price_residual_mlp(folder: Path) -> Scenario:
    return _from_scratch(networks.residual_mlp, electricity.price_rows(folder), epochs=5)


def concrete_layer_norm_mlp(folder: Path) -> Scenario:
    return _from_scratch(networks.layer_norm_mlp, tables.concrete_grades(folder), epochs=100)


def diabetes_tanh_mlp(folder: Path) -> Scenario:
    data = tables.diabetes_progression(folder)
    scaled = data.map(networks.Standardise(data.inputs["train"], (0,)))
    return _from_scratch(networks.tanh_mlp, scaled, epochs=50)


SCENARIOS = {
    recipe.__name__: recipe
    for recipe in (
        cifar6_vgg,
        cifar40_resnet50,
        fashion7_mobilenet,
        fashion5_mixer,
        mnist7_vit,
        clinc60_gru,
        clinc20_e5,
        price_temporal_cnn,
        demand_lstm,
        price_residual_mlp,
        concrete_layer_norm_mlp,
        diabetes_tanh_mlp,
    )
}


def build(name: str, folder: Path) -> Scenario:
    torch.manual_seed(0)  # Every random choice is torch's.
    return SCENARIOS[name](folder)


def _from_scratch(architecture: Callable, data: Data, **options) -> Scenario:
    return trained(architecture(data.inputs["train"], data.outputs), data, **options)
