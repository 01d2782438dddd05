"""The sections that the page and the appendix share, so that both state the same facts."""

from collections.abc import Sequence
from dataclasses import dataclass

from trialwatch._commands.report.blocks import Section
from trialwatch._commands.report.findings import reruns_section, verdict_section
from trialwatch._commands.report.launches import Launches
from trialwatch._commands.report.method import budget_section, selection_section, versions_section
from trialwatch._commands.report.reproducing import recipe_section
from trialwatch._commands.report.space import space_section
from trialwatch._commands.report.trials import leaders_section
from trialwatch._study.results import Results
from trialwatch._study.standing import Standing


@dataclass(frozen=True)
class Contents:
    """A study's name and its sections. Each format puts those in an order of its own."""

    name: str
    verdict: Section
    reruns: Section
    leaders: Section
    recipe: Section
    space: Section
    budget: Section
    selection: Section
    versions: Section


def contents_of(results: Results, standing: Standing, words: Sequence[str]) -> Contents:
    """Gather a study's facts. `words` name the study in the commands that are suggested."""
    launches = Launches(results)
    return Contents(
        name=results.stored.name,
        verdict=verdict_section(results, standing, words),
        reruns=reruns_section(results, standing),
        leaders=leaders_section(results, standing),
        recipe=recipe_section(results, standing, words),
        space=space_section(results, standing, launches),
        budget=budget_section(results, standing),
        selection=selection_section(results, launches),
        versions=versions_section(launches),
    )
