"""The metric of benchmarks/time_to_score.py."""

from time_to_score import find_step_at_score


def format_episodes(returns):
    rows = [f"{10 * (i + 1)},1.0,{score},10\n" for i, score in enumerate(returns)]
    return "step,seconds,return,length\n" + "".join(rows)


def test_find_step_at_score_requires_100_complete_games():
    assert find_step_at_score("", 1) is None
    assert find_step_at_score(format_episodes([50] * 99) + "1000,1.0,5", 1) is None
    assert find_step_at_score(format_episodes([50] * 100), 1) == 1000


def test_find_step_at_score_returns_the_first_step():
    returns = [0] * 100 + [10] * 60 + [0] * 100
    assert find_step_at_score(format_episodes(returns), 5) == 1500
    assert find_step_at_score(format_episodes(returns), 6.1) is None
