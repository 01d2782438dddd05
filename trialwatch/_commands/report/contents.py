"""The sections that the page and the appendix share, so that both state the same facts."""

from dataclasses import dataclass

from trialwatch._commands.report.blocks import Section
from trialwatch._commands.report.findings import reruns_section, verdict_section
from trialwatch._commands.report.method import budget_section, selection_section, versions_section
from trialwatch._commands.report.reproducing import recipe_section
from trialwatch._commands.report.source import Source
from trialwatch._commands.report.space import space_section
from trialwatch._commands.report.trials import leaders_section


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


def contents_of(source: Source) -> Contents:
    return Contents(
        name=source.results.stored.name,
        verdict=verdict_section(source),
        reruns=reruns_section(source),
        leaders=leaders_section(source),
        recipe=recipe_section(source),
        space=space_section(source),
        budget=budget_section(source),
        selection=selection_section(source),
        versions=versions_section(source),
    )
