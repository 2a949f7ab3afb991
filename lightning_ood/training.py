"""Ways to train a classifier so that OOD rows stand out, for any training loop.

Logits have their classes in dimension 1, as for `cross_entropy`. The losses work in at least
float32, and a batch with nothing to learn from gives 0.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.nn.utils import parametrize

from lightning_ood.checks import require_positive, widened

_TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_CAPPED = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, *_TRANSPOSED)
_FIRST_POWER_STEPS = 100


def logit_norm_loss(
    logits: Tensor,
    labels: Tensor,
    temperature: float = 0.04,
    *,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Tensor:
    """Cross-entropy of logits scaled to a length of `1 / temperature` (arXiv:2205.09310).

    Use it in place of `cross_entropy`, whose hard or soft labels and further options it takes.

    Examples:
        >>> round(logit_norm_loss(torch.tensor([[30.0, 40]]), torch.tensor([0])).item(), 2)
        5.01
    """
    require_positive(temperature, "temperature")
    wide = _checked_logits(logits, "logits")
    # The gradient grows as a row shrinks, so rows too short for the dtype are not fully scaled up.
    shortest = 2 / temperature / torch.finfo(logits.dtype).max
    peak = wide.detach().abs().amax(1, keepdim=True)
    wide = wide / torch.where(peak > 0, peak.clamp_min(shortest), 1)
    scaled = wide / (temperature * wide.norm(dim=1, keepdim=True).clamp_min(1))

    labels = torch.as_tensor(labels, device=logits.device)
    if labels.shape == logits.shape:  # Soft labels have no index to ignore.
        labels, ignore_index = labels.to(scaled.dtype), -100
    elif not labels.is_floating_point():
        labels = labels.long()
    loss = cross_entropy(
        scaled,
        labels,
        None if weight is None else weight.to(scaled),
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
    )
    return torch.where((labels != ignore_index).any(), loss, 0)


def outlier_exposure_loss(outlier_logits: Tensor) -> Tensor:
    """Cross-entropy from the uniform distribution, over known outliers (arXiv:1812.04606).

    That is the mean of `logsumexp - mean` over the rows. Add about 0.5 times it to your loss.
    """
    return _mean(-_checked_logits(outlier_logits, "outlier_logits").log_softmax(1))


def energy_margin_loss(
    logits: Tensor, outlier_logits: Tensor, id_margin: float = -25.0, outlier_margin: float = -7.0
) -> Tensor:
    """Pushes ID energies below one margin and outliers' above another (arXiv:2010.03759).

    A row's energy is `-logsumexp`. The loss is the mean squared excess of the ID rows plus the mean
    squared shortfall of the outliers. Add about 0.1 times it to your loss.
    """
    if not id_margin <= outlier_margin:
        raise ValueError(
            f"`id_margin` must not exceed `outlier_margin`, found {id_margin} and "
            f"{outlier_margin}. An energy is minus the logsumexp, so ID rows have the lower ones."
        )
    excess = -_checked_logits(logits, "logits").logsumexp(1) - id_margin
    shortfall = outlier_margin + _checked_logits(outlier_logits, "outlier_logits").logsumexp(1)
    return _mean(excess.relu().square()) + _mean(shortfall.relu().square())


class SpectralNormWrapper(nn.Module):
    """Caps the spectral norm of every linear and convolutional layer in `module`, in place.

    A weight whose norm exceeds `cap` is scaled down to it, and the others are left exactly as they
    are. A kernel counts as a matrix with a row for each output channel. Initialise or load the
    weights first, as their keys in a state dict change.

    Examples:
        >>> layer = nn.Linear(2, 2)
        >>> _ = nn.init.constant_(layer.weight, 5)
        >>> SpectralNormWrapper(layer, cap=3).module.weight.detach()
        tensor([[1.5000, 1.5000],
                [1.5000, 1.5000]])
    """

    def __init__(self, module: nn.Module, cap: float = 3.0) -> None:
        super().__init__()
        require_positive(cap, "cap")
        layers = [layer for layer in module.modules() if isinstance(layer, _CAPPED)]
        if not layers:
            raise ValueError(
                f"{type(module).__name__} has no linear or convolutional layer to cap."
            )
        if any(nn.parameter.is_lazy(layer.weight) for layer in layers):
            raise ValueError("`module` has lazy layers with no weights yet. Run one batch first.")
        for layer in layers:
            capped = _SpectralCap(layer.weight, cap, int(isinstance(layer, _TRANSPOSED)))
            parametrize.register_parametrization(layer, "weight", capped)
        self.module, self.training = module, module.training

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)


class _SpectralCap(nn.Module):
    """Caps a weight's spectral norm, tracked by one power iteration at each use in training.

    Torch's `spectral_norm` has no cap, and never recovers from a weight that starts at zero.
    """

    direction: Tensor

    def __init__(self, weight: Tensor, cap: float, output_dim: int) -> None:
        super().__init__()
        self.cap, self.output_dim = cap, output_dim
        matrix = self._matrix(weight.detach())
        # A private generator leaves the global RNG alone, so the cap does not change the batches.
        start = torch.randn(
            matrix.shape[1], generator=torch.Generator().manual_seed(0), device="cpu"
        )
        self.register_buffer("direction", (start / start.norm()).to(weight))
        for _ in range(_FIRST_POWER_STEPS):
            self._follow(matrix)

    def forward(self, weight: Tensor) -> Tensor:
        with torch.autocast(weight.device.type, enabled=False):
            matrix = self._matrix(weight)
            if self.training:
                self._follow(matrix)
            # A copy, since a second forward pass may come before this one's backward pass.
            norm = matrix.mv(self.direction.to(matrix.dtype, copy=True)).norm()
            return weight / (norm / self.cap).clamp_min(1).to(weight.dtype)

    def extra_repr(self) -> str:
        return f"cap={self.cap}"

    def _matrix(self, weight: Tensor) -> Tensor:
        return widened(weight.movedim(self.output_dim, 0).flatten(1))

    @torch.no_grad()
    def _follow(self, matrix: Tensor) -> None:
        direction = self.direction.to(matrix.dtype)
        stretched = matrix.T.mv(matrix.mv(direction))
        length = stretched.norm()
        self.direction.copy_(torch.where(length > 0, stretched / length, direction))


def _checked_logits(logits: Tensor, name: str) -> Tensor:
    if not isinstance(logits, Tensor) or not logits.is_floating_point():
        found = logits.dtype if isinstance(logits, Tensor) else type(logits).__name__
        raise ValueError(f"`{name}` must be the model's floating-point tensor, found {found}.")
    if logits.ndim < 2 or logits.shape[1] < 2:
        raise ValueError(
            f"`{name}` must have shape [rows, classes, ...] with at least two classes, found "
            f"{list(logits.shape)}. Give a binary classifier two outputs."
        )
    return widened(logits)


def _mean(values: Tensor) -> Tensor:
    """The mean, or 0 for an empty tensor. Either stays in the autograd graph."""
    return values.mean() if values.numel() else values.sum()
