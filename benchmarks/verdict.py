"""Measures the verdict's statistics on simulated reruns, with the functions that give it.

    python -m benchmarks.verdict [STUDIES]

A rerun's value is its trial's true value, plus normal noise with a standard deviation of 1. The
noise of two trials is independent, even under one seed: real seeds that move both alike only help.
A finalist's luck in the search plays no part, because a verdict reads new seeds alone.
"""

import sys
from collections.abc import Sequence

import numpy as np

from trialwatch._study.significance import (
    FIRST_CONFIDENCE,
    LookSize,
    are_all_equal,
    confidence_of_next,
    has_collapsed,
    paired_test,
)

DEFAULT_STUDIES = 20_000
SEED = 0
TYPICAL_LOSS = 20.0  # in standard deviations. A loss this noisy is the likeliest to look unstable.


def one_by_one(finalist: int, most_seeds: int) -> list[LookSize]:
    """A look at three seeds, and another after each seed that is added."""
    return [LookSize(finalist, n_seeds) for n_seeds in range(3, most_seeds + 1)]


# Ways in which a user may go on asking. The series of a look is the index of its finalist.
WAYS_TO_ASK = {
    "one look at 3 seeds": [LookSize(0, 3)],
    "one look at 5 seeds": [LookSize(0, 5)],
    "3 seeds, then 6, 12 and 24": [LookSize(0, n_seeds) for n_seeds in (3, 6, 12, 24)],
    "seeds one by one, from 3 to 20": one_by_one(0, 20),
    "seeds one by one, from 3 to 40": one_by_one(0, 40),
    "10 finalists in turn, with 3 seeds each": [LookSize(finalist, 3) for finalist in range(10)],
    "3 finalists in turn, each one by one to 10": [
        look for finalist in range(3) for look in one_by_one(finalist, 10)
    ],
}


def share_ever_better(looks: Sequence[LookSize], n_studies: int, gain: float = 0.0) -> float:
    """The share of studies in which any of these looks says `better`."""
    random = np.random.default_rng(SEED)
    confidences = [confidence_of_next(looks[:index], look) for index, look in enumerate(looks)]
    finalists = list(dict.fromkeys(look.series for look in looks))
    most_seeds = max(look.n_seeds for look in looks)
    n_better = 0
    for _ in range(n_studies):
        baseline = random.normal(size=most_seeds).tolist()
        losses = {each: random.normal(-gain, size=most_seeds).tolist() for each in finalists}
        n_better += any(
            paired_test(losses[finalist][:n], baseline[:n], confidence).verdict == "better"
            for (finalist, n), confidence in zip(looks, confidences, strict=True)
        )
    return n_better / n_studies


def share_better_when_rounded(n_studies: int) -> float:
    """The share of first looks at 3 seeds that say `better`, with values that are printed coarsely.

    The step is twice the noise. The true values lie anywhere between two steps, and the finalist
    has no gain. Seeds that change nothing give no verdict, as in a study.
    """
    random = np.random.default_rng(SEED)
    n_better = 0
    for _ in range(n_studies):
        true_value = TYPICAL_LOSS + random.uniform(0, 2)
        finalist, baseline = (2 * np.round(random.normal(true_value, size=(2, 3)) / 2)).tolist()
        has_verdict = not (are_all_equal(finalist) and are_all_equal(baseline))
        test = paired_test(finalist, baseline, FIRST_CONFIDENCE)
        n_better += has_verdict and test.verdict == "better"
    return n_better / n_studies


def coverage(n_seeds: int, n_studies: int, gain: float = 1.0) -> float:
    """The share of first looks whose interval holds the true gain."""
    random = np.random.default_rng(SEED)
    n_held = 0
    for _ in range(n_studies):
        finalist = random.normal(-gain, size=n_seeds).tolist()
        baseline = random.normal(size=n_seeds).tolist()
        low, high = paired_test(finalist, baseline, FIRST_CONFIDENCE).interval
        n_held += low <= gain <= high
    return n_held / n_studies


def share_unstable(n_seeds: int, n_studies: int, drop: float = 0.0) -> float:
    """The share of finalists that are called unstable, if one of their seeds is worse by `drop`."""
    random = np.random.default_rng(SEED)
    n_unstable = 0
    for _ in range(n_studies):
        finalist = random.normal(TYPICAL_LOSS, size=1 + n_seeds)  # the first is the search's
        finalist[-1] += drop
        baseline = random.normal(TYPICAL_LOSS, size=n_seeds)
        n_unstable += has_collapsed(finalist.tolist(), [baseline.tolist()])
    return n_unstable / n_studies


def main(n_studies: int) -> None:
    print(f"Of {n_studies:,} simulated studies:\n\nA false `better`, with nothing to gain")
    for name, looks in WAYS_TO_ASK.items():
        print(f"  {name:44}{share_ever_better(looks, n_studies):6.1%}", flush=True)
    when_rounded = share_better_when_rounded(n_studies)
    print(f"  {'one look at 3 seeds, coarsely rounded':44}{when_rounded:6.1%}")
    for n_seeds in (3, 5, 10):
        print(f"\nWith {n_seeds} seeds")
        figures = {"the interval holds the true gain": coverage(n_seeds, n_studies)}
        for gain in (1, 2, 4):
            found = share_ever_better([LookSize(0, n_seeds)], n_studies, gain)
            figures[f"a gain of {gain} std is found"] = found
        figures["a steady finalist is called unstable"] = share_unstable(n_seeds, n_studies)
        figures["a collapse by 30 std is called so"] = share_unstable(n_seeds, n_studies, drop=30)
        for name, share in figures.items():
            print(f"  {name:44}{share:6.1%}", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else DEFAULT_STUDIES)
