import sys
from html.parser import HTMLParser

import numpy as np
import pytest
from results.toys import write_run

import matinee
from matinee.results import estimates, human_scores
from matinee.results.estimates import Curve
from matinee.results.runs import find_runs, group_runs


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.texts = set(), [], []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.texts += [data.strip()] if data.strip() else []

    def get_texts_after(self, text, count):
        return self.texts[self.texts.index(text) + 1 :][:count]


def test_the_interval_of_three_seeds_is_students():
    margin = 4.3027 * 2 / 3**0.5  # From a table of t with 2 degrees of freedom.
    assert estimates.estimate_mean([1, 3, 5]) == pytest.approx((3, 3 - margin, 3 + margin), abs=1e-3)
    assert estimates.estimate_mean([7]) == (7, None, None)


def test_the_mean_curve_covers_only_what_all_seeds_reached():
    x, mean = estimates.compute_mean_curve(
        [Curve(np.array([0, 10]), np.array([0, 10])), Curve(np.array([2, 6]), np.zeros(2))]
    )
    assert (x[0], x[-1]) == (2, 6) and mean.value == pytest.approx(x / 2)


def test_the_interquartile_mean_ignores_outliers_and_resamples_within_games():
    assert estimates.compute_interquartile_mean([[-99, 1, 2, 3], [4, 5, 6, 999]]).value == 3.5
    assert estimates.compute_interquartile_mean([[0, 0], [1, 1]]) == (0.5, 0.5, 0.5)
    # The middle two of four are the larger draw from the first game and the smaller from the second.
    assert estimates.compute_interquartile_mean([[0, 1], [2, 3]]) == (1.5, 1, 2)


def test_seeds_are_grouped_under_the_fewest_settings_that_tell_groups_apart(tmp_path):
    write_run(tmp_path / "a", [1], seed=0)
    write_run(tmp_path / "b", [2], seed=1, metrics_port=9000, tensorboard=True)
    write_run(tmp_path / "c", [3], algo="reinforce", lanes=8, hidden=64)
    write_run(tmp_path / "d", [4], env="Acrobot-v1", gamma=0.5)
    groups = group_runs(find_runs([tmp_path, tmp_path / "a"])[0])
    assert [(group.env, group.label, group.scores) for group in groups] == [
        ("CartPole-v1", "algo=dqn", [1, 2]), ("CartPole-v1", "algo=reinforce", [3]), ("Acrobot-v1", "algo=dqn", [4]),
    ]  # fmt: skip


def test_across_games_random_play_is_0_and_a_human_1_on_the_games_that_all_played(tmp_path):
    for seed in (0, 1):
        for env, random, human in [("ALE/Pong-v5", -20.7, 14.6), ("MsPacmanNoFrameskip-v4", 307.3, 6951.6)]:
            write_run(tmp_path / env / f"random{seed}", [random], env=env, seed=seed, double=False)
            write_run(tmp_path / env / f"human{seed}", [human], env=env, seed=seed, double=True)
    write_run(tmp_path / "unshared", [1e6], env="ALE/Breakout-v5")
    write_run(tmp_path / "not atari", [1e6])
    games, aggregate = human_scores.aggregate_games(group_runs(find_runs([tmp_path])[0]))
    assert games == ["ALE/Pong-v5", "MsPacmanNoFrameskip-v4"]
    assert aggregate == {"double=false": (0, 0, 0), "double=true": (1, 1, 1)}
    page = Page(matinee.report(tmp_path / "ALE", tmp_path / games[1], out=tmp_path / "out"))
    assert page.get_texts_after("double=true", 2) == ["1", "1 to 1"] and (tmp_path / "out/aggregate.pdf").exists()


def test_the_page_is_self_contained_and_names_are_escaped(tmp_path):
    name, env = "<img src=x onerror=alert(1)> {{7}}", r"<script>x</script> $\oops$ 日本:../Id-v0"
    write_run(tmp_path / name, [None, 1, 2], env=env, seed=0)
    write_run(tmp_path / "b", [1, 2, 4], env=env, seed=1)
    write_run(tmp_path / "c", [9], env=env, gamma=0.5)
    page = Page(matinee.report(tmp_path, out=tmp_path / "out"))
    assert str(tmp_path / name) in page.texts and env in page.texts and "script" not in page.tags
    assert len(page.links) == 2 and all(link.startswith("data:image/png;base64,") for link in page.links)
    assert page.get_texts_after("gamma=0.99", 2) == ["2", "3"] and page.get_texts_after("gamma", 2) == ["0.99", "0.5"]
    assert sorted(path.suffix for path in (tmp_path / "out").iterdir()) == [".html", ".pdf", ".pdf", ".png", ".png"]


def test_runs_that_have_just_begun_or_are_writing_a_line_are_reported(tmp_path, call_cli):
    write_run(tmp_path / "new", [], finished=False, double=True)
    with (write_run(tmp_path / "live", [None, 5], finished=False) / "progress.jsonl").open("a") as log:
        log.write('{"seconds": 6.0, "ste')
    result = call_cli("report", "new", "live")
    assert (result.returncode, result.stdout) == (0, "report/report.html\n")
    page = Page(tmp_path / "report/report.html")
    assert (
        page.get_texts_after("live", 5) == ["0", "200", "4", "5", "unfinished"] and "no episode has ended" in page.texts
    )


def test_a_directory_without_runs_and_a_missing_package_are_named(tmp_path, monkeypatch):
    with pytest.raises(matinee.InputError, match="holds no run"):
        matinee.report(tmp_path)
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(matinee.InputError, match=r'pip install "\.\[report\]"'):
        matinee.report(tmp_path)
