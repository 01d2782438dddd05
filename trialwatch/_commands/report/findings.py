"""The report's sections on what the search found: the verdict and the reruns."""

from collections.abc import Sequence

from trialwatch._commands.formatting import (
    metrics_text,
    no_winner_text,
    params_text,
)
from trialwatch._commands.report.blocks import Block, Code, Headline, Paragraph, Section
from trialwatch._core.text import counted
from trialwatch._study.results import Results


def verdict_section(results: Results, words: Sequence[str]) -> Section:
    return Section("verdict", "The verdict", _without_a_verdict(results))


def _without_a_verdict(results: Results) -> list[Block]:
    """What leads, for a study with no baseline and no reruns; or why nothing does."""
    winners = results.winners()
    if not winners:
        return [Headline(no_winner_text(results))]
    if results.is_multi_objective:
        return [Headline(f"The Pareto front has {counted(len(winners), 'trial')}.")]
    (winner,) = winners
    blocks: list[Block] = [
        Headline(f"Trial {winner.uid} is the best, with {metrics_text(results, winner.values)}.")
    ]
    if params := params_text(winner):
        blocks.append(Code(params))
    remark = "It has not been trained again under new seeds, so its lead is unconfirmed."
    return [*blocks, Paragraph(remark)]


def reruns_section(results: Results) -> Section:
    return Section("reruns", "Reruns", [])
