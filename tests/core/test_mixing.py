from functools import partial
from types import SimpleNamespace

from hotlap.backends.precision_modes import int8_modes
from hotlap.search.allocation import ladder
from hotlap.search.mixed import _next_mix


def unit(name, work, static, rows):
    return SimpleNamespace(name=name, work=work, values=work / 500, squared_errors={"static": static, "rows": rows})


def test_the_most_error_for_the_least_time_goes_first():
    units = [unit("large", 1e8, 4e-4, 1e-4), unit("small", 1e6, 4e-4, 3.9e-4), unit("harmless", 1e8, 1e-8, 1e-8)]
    mixes = ladder(units, {}, partial(int8_modes, narrow=True))
    assert [mix.modes for mix in mixes[1:4]] == [
        {"small": "fp32"},
        {"small": "fp32", "large": "rows"},
        {"small": "fp32", "large": "fp32"},
    ]
    assert (mixes[0].time_share, mixes[-1].time_share, mixes[-1].squared_error) == (0, 1, 0)


def test_a_few_trials_find_the_edge_though_the_estimates_are_off():
    mixes = ladder(
        [unit(str(k), 1e8, 1e-3 / k, 3e-4 / k) for k in range(1, 40)],
        {},
        partial(int8_modes, narrow=False, groups=True),
    )

    def trial(index):
        needed = (3 * mixes[index].squared_error + 1e-4) ** 0.5
        return SimpleNamespace(needed_tolerance=needed, passes=lambda tolerance: needed <= tolerance)

    tried = {0: trial(0)}
    while (index := _next_mix(mixes, tried, 0.05)) is not None:
        tried[index] = trial(index)
    best = min(index for index in tried if tried[index].passes(0.05))
    assert len(tried) <= 5 and tried[best].needed_tolerance > 0.046
