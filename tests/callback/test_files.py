"""The callback changes only its own files, and keeps only those that a checkpoint needs."""

import shutil
from argparse import Namespace
from pathlib import Path

import pytest
import safetensors.torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_ood import DetectorSuite, OODCallback
from lightning_ood.private import takes
from tests.callback.checkpointing import earliest
from tests.support import (
    CHECKED,
    FAR,
    TEST,
    TRAIN,
    VAL,
    Model,
    assert_scores_match,
    fit,
    loader,
    trainer,
)

TRUSTING = {"weights_only": False} if takes(Trainer.test, "weights_only") else {}


def assert_finds_a_fit(path=None, model=None, **options):
    ood, model = OODCallback(**options), model or Model()
    trainer(ood).test(model, loader(*TEST), ckpt_path=path, verbose=False, **TRUSTING)
    assert_scores_match(ood.scores["id"], model, TEST[0])


def names_in(folder):
    return sorted(path.name for path in Path(folder).iterdir())


NEWER = {"format": "lightning_ood", "version": "99", "tree": "{}"}
OTHERS = {
    "by hand": lambda path: DetectorSuite(["knn"]).fit(*TRAIN).save(path),
    "from a run": lambda path: (fit(ood := OODCallback(dirpath="x")), ood.suite.save(path)),
    "foreign": lambda path: safetensors.torch.save_file({"images": FAR}, path),
    "newer": lambda path: safetensors.torch.save_file({"w": FAR}, path, NEWER),
    "empty": lambda path: path.touch(),
}


@pytest.mark.filterwarnings("ignore:.*(not this callback's|newer than)")
@pytest.mark.parametrize("kind", OTHERS)
def test_other_files_are_neither_changed_nor_in_the_way(kind):
    Path("run").mkdir()
    OTHERS[kind](path := Path("run/ood.safetensors"))
    for name in "ood-0123456789", "mine.ood", "best.ood":
        shutil.copy(path, f"run/{name}.safetensors")
    Path("run/ood.safetensors.tmp").touch()
    before = {path: path.read_bytes() for path in Path("run").iterdir()}
    _, model = fit(OODCallback(CHECKED), earliest(dirpath="run", filename="best"), max_epochs=3)
    assert {path: path.read_bytes() for path in before} == before
    assert_finds_a_fit(model=model, dirpath="run")
    assert_finds_a_fit("run/best.ckpt")


def test_a_damaged_fit_is_passed_over_and_named():
    _, model = fit(OODCallback(CHECKED))
    path = Path("checkpoints/ood.safetensors")
    shutil.copy(path, "checkpoints/ood-copy.safetensors")
    path.write_bytes(path.read_bytes()[:-600] + bytes(600))
    with pytest.warns(UserWarning, match="damaged"):
        assert_finds_a_fit(model=model)


class WithObjects(Model):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["config"] = Namespace(folder=Path("data"))


@pytest.mark.parametrize("model", [Model, WithObjects])
def test_superseded_fits_and_stale_drafts_go(model):
    Path("run").mkdir()
    for name in "ood", "gone.ood":
        Path(f"run/{name}.safetensors.{'0' * 32}.tmp").touch()
    for epochs in 1, 2, 3:
        for path in Path("run").glob("*.ckpt"):
            path.unlink()
        best = ModelCheckpoint("run", "{epoch}", monitor="epoch", mode="max")
        fit(OODCallback(CHECKED), best, model=model(), max_epochs=epochs)
    assert names_in("run") == ["epoch=2.ckpt", "epoch=2.ood.safetensors", "ood.safetensors"]


def test_fits_stay_while_any_checkpoint_needs_them():
    class SavingItself(Model):
        def on_train_end(self):
            self.trainer.save_checkpoint("far/own.ckpt")

    def run(epochs, *callbacks, **options):
        return fit(OODCallback(CHECKED, dirpath="fits"), *callbacks, max_epochs=epochs, **options)

    run(1, enable_checkpointing=False)[0].save_checkpoint("far/away.ckpt")
    run(2, ModelCheckpoint("run", "best", monitor="epoch", mode="min"))
    Path("run/best.ckpt").rename("run/renamed.ckpt")
    run(3, ModelCheckpoint("run", "best", monitor="epoch", mode="max"))
    run(4, model=SavingItself(), enable_checkpointing=False)
    run(5, enable_checkpointing=False)
    for path in "far/away.ckpt", "far/own.ckpt", "run/renamed.ckpt", "run/best.ckpt":
        assert_finds_a_fit(path)


def test_a_last_checkpoint_that_is_not_the_final_weights():
    last = ModelCheckpoint("run", save_last=True, save_top_k=0, every_n_train_steps=5)
    fit(OODCallback(CHECKED), last)
    assert_finds_a_fit("run/last.ckpt")


def test_an_inherited_best_checkpoint_with_objects_gets_its_fit():
    fitter, _ = fit(best := earliest(dirpath="run"), model=WithObjects())
    fitter.save_checkpoint("resume.ckpt")
    trainer(OODCallback(CHECKED), earliest(dirpath="run"), max_epochs=3).fit(
        Model(), loader(*TRAIN), loader(*VAL), ckpt_path="resume.ckpt", **TRUSTING
    )
    assert_finds_a_fit(best.best_model_path)


def test_an_arrow_backed_file_system(tmp_path):
    arrow = pytest.importorskip("pyarrow.fs")
    import fsspec
    from fsspec.implementations.arrow import ArrowFSWrapper

    class Backed(ArrowFSWrapper):
        def __init__(self):
            super().__init__(arrow.LocalFileSystem())

    fsspec.register_implementation("backed", Backed, clobber=True)
    folder = f"backed://{tmp_path}/fits"
    for epochs in 1, 2:
        ood = OODCallback(CHECKED, dirpath=folder)
        _, model = fit(ood, enable_checkpointing=False, max_epochs=epochs)
    assert names_in("fits") == ["ood.safetensors"]
    assert_finds_a_fit(model=model, dirpath=folder)
