"""Simulated matrices whose truth is known. Run as a module, it prints the larger calibration of the manual."""

import csv

import numpy as np
import pytest

import lab
from lab.leakage.scoring.matrix import read_matrix
from lab.leakage.scoring.predictions import PredictedMatrix
from lab.leakage.scoring.ranking import PredictorRanking
from lab.leakage.scoring.records import ScoreSettings

pytestmark = pytest.mark.slow


def write(path, lines):
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(lines[0]))
        writer.writeheader()
        writer.writerows(lines)
    return path


class World:
    """Row i owns column i. Further columns are of no row's family."""

    def __init__(self, folder, sizes=(2, 2, 2, 2, 2), width=12, seed=0):
        self.folder, self.draws = folder, np.random.default_rng(seed)
        self.families = np.repeat(np.arange(len(sizes)), sizes)
        self.shape = (len(self.families), width)
        self.diagonal = np.eye(*self.shape, dtype=bool)
        self.shift = self.noise() * self.draws.uniform(0.5, 3, width) + 3 * self.draws.normal(size=width)

    def noise(self, *count):
        return self.draws.normal(size=(*count, *self.shape))

    def structured(self, kind, *count):
        """Nothing in one draw says anything about another."""
        values, rows = self.noise(*count) + self.noise(*count)[..., :1, :], self.families
        if kind in ("rows", "families"):
            values += 2 * self.noise(*count)[..., :1]
        if kind == "families":
            values += 2 * self.noise(*count)[..., rows, :] + 2 * self.noise(*count)[..., rows, :1]
        if kind == "strengths":
            values = abs(values) * np.exp(self.noise(*count)[..., :1])
        return values + 10 * self.diagonal

    def lines(self, **fields):
        """A field is an array that broadcasts to [row, column]."""
        fields = {name: np.broadcast_to(value, self.shape) for name, value in ({"shift": self.shift} | fields).items()}
        return [
            {"row": f"r{r}", "column": f"c{c}", "family": f"f{self.families[r]}", "own_column": f"c{r}"}
            | {"column_family": f"f{self.families[c]}" if c < self.shape[0] else "other"}
            | {name: values[r, c] for name, values in fields.items()}
            for r, c in np.ndindex(self.shape)
        ]

    def matrix(self, **fields):
        return write(self.folder / "matrix.csv", self.lines(**fields))

    def predictions(self, predictors, file="predictions.csv", **about):
        lines = [
            {"predictor": name, "row": f"r{r}", "column": f"c{c}", "value": value} | about
            for name, values in predictors.items()
            for (r, c), value in np.ndenumerate(np.broadcast_to(values, self.shape))
        ]
        return write(self.folder / file, lines)


def find(lines, predictor, track="shift", scale="z", cells="dev"):
    (line,) = (x for x in lines if (x.predictor, x.track, x.scale, x.cells) == (predictor, track, scale, cells))
    return line


def null_champions(world, kind, runs, permutations):
    """The best of 200 random predictors. A fifth of the cells are missing, as if quarantined."""
    matrix = read_matrix(world.matrix())
    for seed in range(runs):
        kept = matrix.dev & (world.draws.random(world.shape) > 0.2)
        predictors = [PredictedMatrix(str(n), values) for n, values in enumerate(world.structured(kind, 200))]
        settings = ScoreSettings(permutations=permutations, seed=seed)
        ranking = PredictorRanking(predictors, np.where(kept, world.structured(kind), np.nan), matrix, "z", settings)
        yield ranking.select("predictor").summary, ranking


KINDS = ("cells", "rows", "families", "strengths")


def test_the_best_of_200_random_predictors_is_significant_about_one_time_in_twenty(tmp_path):
    world, rates, champions = World(tmp_path, (2, 2, 2, 2, 2), 10), [], []
    for kind in KINDS:
        found = [champion for champion, _ in null_champions(world, kind, 70, 99)]
        rates.append(np.mean([champion.p_value <= 0.05 for champion in found]))
        champions += found
    assert max(rates) < 0.13
    assert 0.02 <= np.mean(rates) <= 0.08
    # The best of 200 looks good on the cells that picked it, and is worth nothing on the others.
    assert np.mean([champion.noise_band for champion in champions]) > 0.4
    assert abs(np.mean([champion.tau.value for champion in champions])) < 0.04
    assert np.mean([champion.tau.low <= 0 <= champion.tau.high for champion in champions]) >= 0.93


def test_permutations_spread_as_widely_as_random_predictors_do_where_rows_differ_and_cells_are_missing(tmp_path):
    """Scaling both sides on the same cells made this ratio 1.06, and the best of 200 significant too often."""
    world = World(tmp_path, (2,) * 6 + (3, 3), 24)
    ratios = [
        ranking.test_statistics.var() / ranking.permuted_statistics.var()
        for _, ranking in null_champions(world, "rows", 40, 99)
    ]
    assert np.mean(ratios) == pytest.approx(1, abs=0.04)


def test_a_planted_predictor_wins(tmp_path):
    world = World(tmp_path)
    entrants = {f"noise {n}": values for n, values in enumerate(world.noise(30))}
    result = lab.score(world.matrix(), world.predictions(entrants | {"planted": world.shift + world.noise() / 2}))
    assert set(result.main.champion.picks.values()) == {result.leaderboard[0].predictor} == {"planted"}
    assert result.headline.p_value < 0.01 < result.leaderboard[1].p_value
    assert result.headline.tau > result.main.champion.noise_band > result.headline.control_tau
    assert result.main.beyond_control.low > 0


def test_no_predictor_tops_the_board_among_equals_or_by_chance(tmp_path):
    world = World(tmp_path)
    twins = {"one": world.shift, "twice": 2 * world.shift}
    lab.score(world.matrix(), world.predictions(twins), tmp_path / "twins", permutations=99)
    assert "2 predictors share the top of the board" in lab.report(tmp_path / "twins").read_text()
    lab.score(world.matrix(), world.predictions({"backwards": -world.shift}), tmp_path / "none", permutations=99)
    assert "tops the board" not in lab.report(tmp_path / "none").read_text()


def test_a_column_constant_predictor_scores_nothing_on_the_z_scale(tmp_path):
    world = World(tmp_path)
    offsets = world.shift.mean(0)
    result = lab.score(world.matrix(), world.predictions({"flat": offsets, "noisy": offsets + world.noise() / 100}))
    assert min(find(result.scores, name, scale="raw").tau for name in ("flat", "noisy")) > 0.5
    assert (find(result.scores, "flat").tau, "constant" in find(result.scores, "flat").reason) == (None, True)
    assert abs(result.headline.tau) < 0.25
    assert result.headline.p_value > 0.05


def test_a_symmetric_predictor_scores_nothing_on_the_antisymmetric_part(tmp_path):
    world = World(tmp_path, width=10)
    entrants = {"symmetric": world.shift + world.shift.T, "antisymmetric": world.shift - world.shift.T}
    result = lab.score(world.matrix(), world.predictions(entrants), tmp_path / "run")
    with (tmp_path / "run/cuts.csv").open() as file:
        taus = {x["predictor"]: float(x["tau"]) for x in csv.DictReader(file) if x["cells"] == "antisymmetric"}
    assert (taus["symmetric"], taus["antisymmetric"]) == (0, pytest.approx(1))
    assert find(result.scores, "symmetric").tau > 0.3


@pytest.mark.parametrize("beside", [True, False])
def test_quarantined_values_change_no_dev_score(tmp_path, beside):
    world = World(tmp_path)
    held = ((world.draws.random(world.shape) < 0.2) | (world.families[:, None] == 4)) & ~world.diagonal
    entrants = world.predictions({"good": world.shift + world.noise(), "bad": world.noise()})
    given = {"shift": world.shift, "log_odds": world.noise(), "dose": world.noise()[:, :1], "base_level": world.noise()}
    dev, quarantine = [], []
    for run, unseal in enumerate((False, True, True)):
        fields = {name: np.where(held, 50 * world.noise(), values) for name, values in given.items()}
        lines = world.lines(split=np.where(held, "quarantine_sampled", "dev"), **fields)
        matrix = write(tmp_path / "matrix.csv", [x for x in lines if x["split"] == "dev" or not beside])
        if beside:
            write(tmp_path / "quarantine.csv", [x for x in lines if x["split"] != "dev"])
        result = lab.score(matrix, entrants, tmp_path / str(run), unseal=unseal, permutations=99)
        lines = [line for line in result.scores if line.cells == "dev"]
        dev.append((lines, result.leaderboard, result.tracks, result.cuts, result.gates))
        quarantine.append([line.tau for line in result.scores if line.cells == "quarantine"])
    assert dev[0] == dev[1] == dev[2]
    assert quarantine[0] == [] != quarantine[1] != quarantine[2]


if __name__ == "__main__":
    import sys
    import tempfile
    from pathlib import Path

    from lab.leakage.scoring.statistics.intervals import fold_means

    for kind in sys.argv[1:] or KINDS:
        with tempfile.TemporaryDirectory() as folder:
            figures = [
                (
                    champion.p_value <= 0.05,
                    ranking.taus.mean(1).max(),
                    champion.tau.value,
                    champion.tau.low <= 0 <= champion.tau.high,
                    np.mean([tau.low <= 0 <= tau.high for tau in fold_means(ranking.taus[:20], [0] * 20)]),
                )
                for champion, ranking in null_champions(World(Path(folder), (2,) * 6 + (3, 3), 24), kind, 400, 999)
            ]
        line = "significant {:.1%}, best tau {:.2f}, held out {:.3f}, its interval holds 0 {:.1%}, any one's {:.1%}"
        print(f"{kind}:", line.format(*np.mean(figures, 0)), flush=True)
