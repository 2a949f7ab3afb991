"""What the user has said about the model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import filter as matching

from torch import nn

from lightning_ood.checks import require_choice, require_count
from lightning_ood.detectors import ProbingDetector
from lightning_ood.model.extra import ExtraScores, digest_of
from lightning_ood.model.hooks import dropout_layers, submodules
from lightning_ood.model.layout import Layout, Pool
from lightning_ood.private import plain_name
from lightning_ood.rows import INPUT, PERPLEXITY
from lightning_ood.tasks import task_named


@dataclass(frozen=True)
class Hints:
    """The user's options on how to read the model. `discover` finds any that are left out."""

    task: str | None = None
    head: str | Sequence[str] | None = None
    layer: str | None = None
    pool: Pool | None = None
    mc_dropout: int = 0
    views: Sequence[str] | None = None
    profile_width: int | None = None
    """How many columns the credibility profile must have. 0 asks for the features."""
    probing: Sequence[ProbingDetector] = ()
    extra_scores: ExtraScores | None = None

    def __post_init__(self) -> None:
        if self.task is not None:
            task_named(self.task)
        if self.pool is not None and not callable(self.pool):
            require_choice(self.pool, "pool", ("mean", "first", "last"))
        if isinstance(self.views, str):
            raise ValueError(f"`views` takes a list of names. Pass `[{self.views!r}]`.")
        if self.mc_dropout:
            require_count(self.mc_dropout, "mc_dropout", 2)
        extra = {} if self.extra_scores is None else self.extra_scores
        if not isinstance(extra, Mapping) or not all(
            name and isinstance(name, str) and callable(each) for name, each in extra.items()
        ):
            raise ValueError(
                "`extra_scores` takes functions by name, as in "
                f'`{{"reconstruction": lambda module, batch: ...}}`; found {extra!r}.'
            )

    @property
    def extra_digests(self) -> dict[str, str]:
        return {name: digest_of(each) for name, each in (self.extra_scores or {}).items()}

    @property
    def pool_name(self) -> str:
        return "custom" if callable(self.pool) else self.pool or "mean"

    def check(self, model: nn.Module) -> list[str]:
        """Refuse names that the model lacks. Returns the names of the heads."""
        modules = submodules(model)
        if self.layer is not None:
            require_choice(plain_name(self.layer), "layer", modules)
        for view in self.views or ():
            require_choice(plain_name(view), "view", [INPUT, PERPLEXITY, *modules])
        for layer in (layer for each in self.probing for layer in each.layers or ()):
            require_choice(plain_name(layer), "layers", [INPUT, *modules])
        if self.mc_dropout and not dropout_layers(model):
            raise ValueError("`mc_dropout` needs `nn.Dropout` layers, and the model has none.")
        linear = [name for name, module in modules.items() if isinstance(module, nn.Linear)]
        heads = []
        for given in [self.head] if isinstance(self.head, str) else self.head or []:
            if not isinstance(given, str):
                raise ValueError(f"`head` takes the name of a layer, found {type(given).__name__}.")
            name = plain_name(given)
            if name in modules and name not in linear:
                raise ValueError(
                    f"`head` must name an nn.Linear, but {name!r} is a "
                    f"{type(modules[name]).__name__}. The last linear layers are {linear[-8:]}; "
                    "for another kind of head, name the features with `layer=`."
                )
            heads += [name] if name in linear else matching(linear, name) or [name]
            require_choice(heads[-1], "head", linear)
        return heads

    def allows(self, layout: Layout, model: nn.Module) -> bool:
        """Whether a saved layout is one that these hints could have led to."""
        return (
            self.task in (None, layout.task)
            and self.check(model) in ([], list(layout.calls))
            and (self.layer is None or plain_name(self.layer) == layout.layer)
            and (self.pool is None or self.pool_name == layout.pool)
            and self.mc_dropout in (0, layout.mc_dropout)
            and (self.extra_scores is None or self.extra_digests == layout.extra_scores)
            and (self.profile_width != 0 or layout.profiled is None)
            and (
                self.views is None
                or {*self.views, layout.profiled} == {*layout.views, layout.profiled}
            )
        )
