"""Sending the figures, the web page and the fit to the Trainer's loggers."""

import posixpath
import tempfile
from collections.abc import Mapping
from io import BytesIO
from pathlib import Path
from typing import Any
from urllib.parse import urlparse

import numpy as np
from lightning.pytorch import Trainer
from matplotlib.figure import Figure
from matplotlib.image import imread

from lightning_ood.callback.keys import as_path
from lightning_ood.checks import is_a
from lightning_ood.plots.style import rendered
from lightning_ood.private import stores_checkpoints
from lightning_ood.report import Report
from lightning_ood.report.figures import figures, input_figures
from lightning_ood.report.page import page
from lightning_ood.setbacks import forgiving
from lightning_ood.suite import DetectorSuite, storage


class Destination:
    """An adapter for one kind of logger. This base class, for any other logger, takes nothing."""

    is_local = True
    """Whether what the logger gets stays with the user, and goes to no tracking server."""

    def __init__(self, logger: Any) -> None:
        self.logger = logger

    def add_image(self, tag: str, pixels: np.ndarray, step: int) -> bool:
        """Log an image, and return whether this logger takes images."""
        return False

    def add_page(self, tag: str, html: bytes, step: int) -> None:
        pass

    def add_fit(self, path: Path, checkpoint: str, is_best: bool) -> None:
        """Store the fit's file at `path` with the logger's copy of `checkpoint`."""


class TensorBoard(Destination):
    def add_image(self, tag: str, pixels: np.ndarray, step: int) -> bool:
        self.logger.experiment.add_image(tag, pixels, step, dataformats="HWC")
        return True


class MLflow(Destination):
    def __init__(self, logger: Any) -> None:
        self.client, self.run = logger.experiment, logger.run_id
        store = urlparse(self.client.get_run(self.run).info.artifact_uri)
        self.is_local = store.scheme in ("", "file")

    def add_image(self, tag: str, pixels: np.ndarray, step: int) -> bool:
        self.client.log_image(self.run, pixels, f"{as_path(tag)}.png")
        return True

    def add_page(self, tag: str, html: bytes, step: int) -> None:
        self.client.log_text(self.run, html.decode(), f"{tag}.html")

    def add_fit(self, path: Path, checkpoint: str, is_best: bool) -> None:
        self.client.log_artifact(self.run, path, Path(checkpoint).stem)  # The checkpoint's folder.


class WeightsAndBiases(Destination):
    is_local = False  # An offline run is uploaded later.

    def add_image(self, tag: str, pixels: np.ndarray, step: int) -> bool:
        self.logger.log_image(as_path(tag), [pixels], step)
        return True

    def add_page(self, tag: str, html: bytes, step: int) -> None:
        import wandb

        self.logger.log_metrics({tag: wandb.Html(html.decode(), inject=False)}, step)

    def add_fit(self, path: Path, checkpoint: str, is_best: bool) -> None:
        """Log a separate artifact, since a new version of the model's would move its `latest`."""
        import wandb

        run, about = self.logger.experiment, {"original_filename": Path(checkpoint).name}
        artifact = wandb.Artifact(f"{path.stem}-{run.id}", "ood-fit", metadata=about)
        artifact.add_file(str(path))
        run.log_artifact(artifact, aliases=["latest", "best"] if is_best else ["latest"])


_KINDS = {"TensorBoardLogger": TensorBoard, "MLFlowLogger": MLflow, "WandbLogger": WeightsAndBiases}


def _destination(logger: Any) -> Destination:
    return next((kind for name, kind in _KINDS.items() if is_a(logger, name)), Destination)(logger)


def show(
    trainer: Trainer, report: Report, prefix: str, further: Mapping[str, Figure], upload: bool
) -> str:
    """Write the page and return its path. Figures go to loggers that take them, or into files.

    Args:
        further: More figures, by tags that already have their prefix.
        upload: Whether the page and figures that show inputs may go to a tracking server too.
    """
    folder, step = _run_folder(trainer), trainer.global_step
    plain, inputs = figures(report), input_figures(report)
    html, path = page(report, plain), posixpath.join(folder, prefix, "report.html")
    storage.write_bytes(path, html)

    tagged = {f"{prefix}/{tag}": each for tag, each in (plain | inputs).items()} | dict(further)
    images = {tag: rendered(figure, "png") for tag, figure in tagged.items()}
    private, taken = {f"{prefix}/{tag}" for tag in inputs}, set()
    for logger in trainer.loggers:
        with forgiving(f"Sending figures to {type(logger).__name__}"):
            destination = _destination(logger)
            takes_inputs = upload or destination.is_local
            for tag, png in images.items():
                is_allowed = takes_inputs or tag not in private
                if is_allowed and destination.add_image(tag, _pixels(png), step):
                    taken.add(tag)
            if takes_inputs or not report.previews:
                destination.add_page(f"{prefix}/report", html, step)
    for tag in images.keys() - taken:
        storage.write_bytes(posixpath.join(folder, f"{as_path(tag)}.png"), images[tag])
    return path


def send_fit(trainer: Trainer, suite: DetectorSuite, name: str, checkpoint: str) -> None:
    """Send a checkpoint's fit to each logger that stores checkpoints (`log_model`)."""
    best = [getattr(each, "best_model_path", None) for each in trainer.checkpoint_callbacks]
    for logger in filter(stores_checkpoints, trainer.loggers):
        with (
            forgiving(f"Sending the fit to {type(logger).__name__}"),
            tempfile.TemporaryDirectory() as folder,
        ):
            suite.save(path := Path(folder, f"{name}.safetensors"))
            _destination(logger).add_fit(path, checkpoint, checkpoint in best)


def _run_folder(trainer: Trainer) -> str:
    """The folder of the first logger's run, where `ModelCheckpoint` saves by default."""
    logger = trainer.loggers[0]
    if logger.log_dir:
        return str(logger.log_dir)
    version = logger.version if isinstance(logger.version, str) else f"version_{logger.version}"
    return posixpath.join(logger.save_dir or trainer.default_root_dir, str(logger.name), version)


def _pixels(png: bytes) -> np.ndarray:
    return (imread(BytesIO(png))[..., :3] * 255).round().astype(np.uint8)
