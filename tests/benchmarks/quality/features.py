"""AUROC and FPR95 of every detector on real features, beside pytorch-ood's.

    python -m tests.benchmarks.quality.features FOLDER [FOLDER ...]

A scenario's figure is the mean of its near-OOD figure and its mean far-OOD figure.
`feature_scenarios.py` builds further folders. Without pytorch-ood installed, only this library is
measured.
"""

import argparse
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
from scipy.stats import spearmanr

from lightning_ood import DetectorSuite
from lightning_ood.detectors import CATALOGUE
from lightning_ood.functional import ranking_metrics


def load_scenario(path):
    arrays = {name: torch.from_numpy(array) for name, array in np.load(path).items()}
    return {name: array if "labels" in name else array.float() for name, array in arrays.items()}


def figure(scenario, score):
    """For each detector that `score(features)` names, (AUROC, FPR95) in percent."""
    inside = score(scenario["test_features"])
    found = {name: {"near": [], "far": []} for name in inside}
    for key in (key for key in scenario if key.startswith("ood_")):
        for name, outside in score(scenario[key]).items():
            scores = torch.cat([inside[name], outside]).nan_to_num(0)
            metrics = ranking_metrics(scores, torch.arange(len(scores)) >= len(inside[name]))
            found[name][key.split("_")[1]].append([metrics["auroc"], metrics["fpr95"]])
    return {
        name: 50 * (np.mean(kinds["near"], 0) + np.mean(kinds["far"], 0))
        for name, kinds in found.items()
    }


def measure(s, with_peer):
    """Rows of figures by name, the least rank correlation with the peer, and the flagged share."""
    z, y, head = s["train_features"], s["train_labels"], (s["weight"], s["bias"])
    defaults = {
        "default": DetectorSuite().fit(z, y, head=head),
        "default, no head": DetectorSuite().fit(z, y),
        "default, no labels": DetectorSuite().fit(z, head=head),
        "default, neither": DetectorSuite().fit(z),
    }
    rows = {name: figure(s, suite.score)["combined"] for name, suite in defaults.items()}
    flagged = defaults["default"].calibrate(s["val_features"]).is_ood(s["test_features"])
    everything = DetectorSuite([name for name in CATALOGUE if name != "mutual_information"])
    rows |= figure(s, everything.fit(z, y, head=head).score)
    del rows["combined"]
    correlations = {}
    if with_peer:
        from tests.benchmarks.peers import pairs

        sample = torch.cat([s[key][:400] for key in s if key.startswith(("test_f", "ood_"))])
        for name, (ours, fit_peer) in pairs(*head).items():
            try:
                peer = fit_peer(z, y)
            except (ValueError, RuntimeError):  # Such as a covariance that it cannot factorise.
                continue
            rows[f"peer {name}"] = figure(s, lambda x, peer=peer: {"": peer(x)})[""]
            scores = DetectorSuite([ours]).fit(z, y, head=head).score(sample)[name]
            correlations[name] = spearmanr(scores, peer(sample)).statistic
    return rows, correlations, flagged.float().mean().item()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path)
    for folder in parser.parse_args().folders:
        paths = sorted(folder.glob("*.npz"))
        results = [measure(load_scenario(path), find_spec("pytorch_ood")) for path in paths]
        rows, correlations, flagged = zip(*results, strict=True)

        def cell(name, among):
            found = [each[name] for each in among if name in each]
            return "{:.1f} / {:.1f}".format(*np.mean(found, 0)) if len(found) == len(among) else ""

        columns = [*(path.stem for path in paths), "Mean", "pytorch-ood's mean", "Least Spearman"]
        print(f"\n| AUROC / FPR95 | {' | '.join(columns)} |\n{'|---' * (len(columns) + 1)}|")
        for name in (name for name in rows[0] if not name.startswith("peer")):
            ranks = [each[name] for each in correlations if name in each]
            cells = [
                *(cell(name, [each]) for each in rows),
                cell(name, rows),
                cell(f"peer {name}", rows),
            ]
            print(f"| {name} | {' | '.join(cells)} | {f'{min(ranks):.4f}' if ranks else ''} |")
        best = [
            max((v[0] for k, v in each.items() if k.startswith("peer")), default=np.nan)
            for each in rows
        ]
        print(f"\nDefault's mean AUROC: {np.mean([each['default'][0] for each in rows]):.2f}")
        print(f"pytorch-ood's best with hindsight: {np.round(best, 1)}, mean {np.mean(best):.2f}")
        print(f"ID test rows flagged at alpha 0.05: {np.round(flagged, 3)}")


if __name__ == "__main__":
    with torch.no_grad():
        main()
