"""Results as Markdown."""

from dataclasses import dataclass
from statistics import fmean

from tests.benchmarks.quality.default import Default
from tests.benchmarks.quality.figures import Areas

COLUMNS = (
    *("Scenario", "Accuracy or R²", "Near / far / shift", "Mean", "ID flagged", "Broken"),
    *("Best peer, with hindsight", "Near / far / shift", "Mean"),
)


@dataclass
class Result:
    name: str
    skill: float
    is_regression: bool
    is_tabular: bool
    ours: Default
    peers: dict[str, Areas]


def header() -> str:
    return f"{_line(*COLUMNS)}\n{'|---' * len(COLUMNS)}|"


def row(result: Result) -> str:
    ours = result.ours
    missed = f" ({ours.hardest_broken})" if ours.broken_flagged < 1 else ""
    return _line(
        result.name,
        f"{result.skill:.0f}%",
        *_cells(ours.areas),
        f"{ours.id_flagged:.1%}",
        f"{ours.broken_flagged:.0%}{missed}",
        *_best_cells(result.peers),
    )


def row_of_means(results: list[Result]) -> str:
    best = [each.peers[_best(each.peers)] for each in results if each.peers]
    return _line(
        "Mean",
        "",
        *_cells(_ours(results)),
        f"{fmean(each.ours.id_flagged for each in results):.1%}",
        f"{fmean(each.ours.broken_flagged for each in results):.0%}",
        *_best_cells({"the best of each": Areas.averaged(best)} if best else {}),
    )


def best_single_peers(results: list[Result]) -> str:
    """Over all scenarios, and over the two groups to which further peers apply."""
    groups = {
        "All scenarios": results,
        "Classifiers": [each for each in results if not each.is_regression],
        "Tables and series": [each for each in results if each.is_tabular],
    }
    lines = []
    for title, group in groups.items():
        if peers := _common_peers(group):
            name, ours = _best(peers), _ours(group)
            lines.append(
                f"- {title} ({len(group)}): ours has {ours.mean:.1f} ({ours}), and the best single "
                f"peer, {name}, has {peers[name].mean:.1f} ({peers[name]})."
            )
    return "\n".join(lines)


def _common_peers(results: list[Result]) -> dict[str, Areas]:
    """The means of the peers that ran on every scenario."""
    return {
        name: Areas.averaged([each.peers[name] for each in results])
        for name in (results[0].peers if results else ())
        if all(name in each.peers for each in results)
    }


def _ours(results: list[Result]) -> Areas:
    return Areas.averaged([each.ours.areas for each in results])


def _best(peers: dict[str, Areas]) -> str:
    return max(peers, key=lambda name: peers[name].mean)


def _best_cells(peers: dict[str, Areas]) -> tuple[str, ...]:
    return (name := _best(peers), *_cells(peers[name])) if peers else ("", "", "")


def _cells(areas: Areas) -> tuple[str, str]:
    return str(areas), f"{areas.mean:.1f}"


def _line(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"
