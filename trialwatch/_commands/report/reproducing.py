"""The report's section on the winner: what trained it, and the lines that train it again."""

from collections.abc import Sequence

from trialwatch._commands.formatting import json_text, no_weights_text
from trialwatch._commands.recipe import training_command, trialwatch_command
from trialwatch._commands.report.blocks import Block, Code, Facts, Paragraph, Section
from trialwatch._commands.report.trials import trial_label
from trialwatch._commands.trial_setup import launch_of
from trialwatch._core import keys
from trialwatch._core.secrets import MASK
from trialwatch._storage.records import StoredTrial
from trialwatch._study.results import Results


def recipe_section(results: Results, words: Sequence[str]) -> Section:
    which = "the front's first trial" if results.is_multi_objective else "the winner"
    title = f"Reproducing {which}"
    winners = results.winners()
    if not winners:
        return Section("recipe", title, [])

    winner = winners[0]
    launch = launch_of(results, winner)
    seed = winner.system_attrs.get(keys.RUN_SEED)
    facts = {
        "Trial": trial_label(winner),
        "Seed": None if seed is None else str(seed),
        "Function": launch.get("settings", {}).get("objective"),
        "Git commit": launch.get("git_commit"),
        "Weights": _weights_text(results, winner),
    }
    blocks: list[Block] = [Facts(facts)]
    if launch:  # else plain Optuna ran it, and what it ran is not stored
        blocks += _command_blocks(results, winner, words)
    if winner.params:
        blocks += [Paragraph("Its exact parameters:"), Code(json_text(winner.nested_params))]
    return Section("recipe", title, blocks)


def _command_blocks(results: Results, trial: StoredTrial, words: Sequence[str]) -> list[Block]:
    """The lines that train a trial again: a program's own, and trialwatch's."""
    blocks: list[Block] = []
    if line := training_command(results, trial):
        blocks += [Paragraph("To train it again without trialwatch:"), Code(line)]
        if MASK in line:
            blocks.append(Paragraph(f"Secrets are not stored. Write each in place of its {MASK}"))
    line = trialwatch_command(results, trial, words)
    return [*blocks, Paragraph("To train it again, and compare the two values:"), Code(line)]


def _weights_text(results: Results, trial: StoredTrial) -> str | None:
    """Where in the study's folder the weights are that scored a trial, or why there are none."""
    weights = results.weights(trial)
    if weights is None:
        return no_weights_text(results, trial)
    return f"{weights.relative_to(results.study.output)}, in the study's folder"
