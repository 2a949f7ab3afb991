"""A half-hourly stream of prices and demand, as rows and as windows.

It is split by whole days, since neighbouring rows are nearly copies of each other.
"""

from pathlib import Path

import torch
from torch import Tensor

from tests.benchmarks.quality.scenario import Data, deal, shuffled
from tests.benchmarks.quality.tables import add_faults, on_scale_of, one_column, read_csv

READINGS, DEMAND, PRICE_RISES = slice(1, 6), 2, 6
FIRST_FULL_DAY = 363
"""Until then, Victoria's three columns hold constants."""
WINDOW, HORIZON = 16, 4


def price_rows(folder: Path) -> Data:
    """Whether the price is up, from one row. The days of most transfer are held out."""
    days = _days(folder)[FIRST_FULL_DAY:]
    transfer = days[..., READINGS][..., -1].mean(1)
    near = transfer > transfer.quantile(0.88)
    data = _by_day(days[..., :PRICE_RISES], days[..., PRICE_RISES].long(), near)
    return add_faults(data, folder)


def price_windows(folder: Path) -> Data:
    """Whether the price is up just after a window. Weekends are held out."""
    days = _days(folder)[FIRST_FULL_DAY:]
    weekday = torch.arange(len(days)) % 7
    demand = torch.stack([days[weekday == day, :, DEMAND].mean() for day in range(7)])
    weekend = torch.isin(weekday, demand.argsort()[:2])  # The file has no dates.
    past, future = _windows(days)
    return _add_faults(_by_day(past, future[..., 0, PRICE_RISES].long(), weekend), folder)


def demand_windows(folder: Path) -> Data:
    """Demand in the two hours after a window. Eight weeks of the last winter are held out."""
    days = _days(folder)[FIRST_FULL_DAY:]
    winter = torch.isin(torch.arange(len(days)), torch.arange(420, 476))
    past, future = _windows(days)
    demand = future[..., DEMAND]
    return _add_faults(_by_day(past, (demand - demand.mean()) / demand.std(), winter), folder)


def _days(folder: Path) -> Tensor:
    return read_csv(folder / "electricity.csv").unflatten(0, (-1, 48))


def _windows(days: Tensor) -> tuple[Tensor, Tensor]:
    """`[days, windows, time, columns]`: the readings, and the whole rows that follow them."""
    past, future = days.unfold(1, WINDOW + HORIZON, 2).mT.split([WINDOW, HORIZON], dim=2)
    return past[..., READINGS], future


def _by_day(x: Tensor, y: Tensor, near: Tensor) -> Data:
    days = deal(~near, held_out=90)
    data = Data.split(x, y, days)
    data.add("near", days=x[near])
    targets = {name: each.flatten(0, 1) for name, each in data.targets.items()}
    return Data(data.inputs, targets).map(lambda each: each.flatten(0, 1))


def _add_faults(data: Data, folder: Path) -> Data:
    """Adds the far, shifted and broken sets of windows."""
    train, test = data.inputs["train"], shuffled(data.inputs["test"])[:400]
    power_plant = read_csv(folder / "uci_power_plant.csv").unfold(0, WINDOW, WINDOW).mT
    data.add(
        "far",
        other_table=on_scale_of(train, power_plant[:400]),
        random_walk=on_scale_of(train, torch.randn_like(test).cumsum(1)),
    )
    faulty, deviation = one_column(test)[:, None], train.std((0, 1))
    early_windows, _ = _windows(_days(folder)[:FIRST_FULL_DAY])
    data.add(
        "shift",
        drift=test + faulty * 2 * deviation * torch.linspace(0, 1, WINDOW)[:, None],
        stuck=test.where(~faulty, test[:, :1]),
        lost_readings=test * (torch.rand_like(test) > 0.03),
        hourly=test[:, ::2].repeat_interleave(2, dim=1),
        without_victoria=shuffled(early_windows.flatten(0, 1))[:400],
    )
    data.add(
        "broken",
        sentinel=test.where(~faulty, -999),
        zeros=torch.zeros_like(test),
        percent=100 * test,
        transposed=test.mT.reshape(test.shape),
    )
    return data
