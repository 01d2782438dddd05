"""The report's section on the winner: what trained it, and the lines that train it again."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from trialwatch._commands.formatting import json_text, trial_label
from trialwatch._commands.handover import weights_text
from trialwatch._commands.masks import SECRETS_ARE_MASKED
from trialwatch._commands.recipe import training_command, trialwatch_command
from trialwatch._commands.report.blocks import Block, Code, Facts, Paragraph, Section
from trialwatch._commands.report.source import Source
from trialwatch._commands.trial_setup import edited_code, kept_file_of, launch_of, words_with_a_file
from trialwatch._commands.verdict import chosen_by
from trialwatch._config.study_file import StudyFile
from trialwatch._core import keys
from trialwatch._core.secrets import MASK
from trialwatch._storage.records import LaunchRecord, StoredTrial
from trialwatch._study.results import Results
from trialwatch._study.stored_runs import runs_of


def recipe_section(source: Source) -> Section:
    results = source.results
    standing = source.standing
    which = "a trial of the front" if results.is_multi_objective else "the winner"
    title = f"Reproducing {which}"
    winner = standing.winner
    if winner is None:
        return Section("recipe", title, [])

    launch = launch_of(results, winner)
    seeds = [run.system_attrs.get(keys.RUN_SEED) for run in runs_of(winner)]
    label_of_seeds = "Seeds" if len(seeds) > 1 else "Seed"
    facts = {
        "Trial": trial_label(winner),
        label_of_seeds: None if None in seeds else ", ".join(map(str, seeds)),
        "Function": launch.get("settings", {}).get("objective"),
        "Its code": _kept_code_text(results, launch),
        "Git commit": launch.get("git_commit"),
        "Weights": weights_text(results, winner, partial(_place_text, results)),
    }
    blocks: list[Block] = [Facts(facts)]
    if launch:  # else plain Optuna ran it, and what it ran is not stored
        blocks += _command_blocks(results, winner, source.words)
    if winner.params:
        blocks += [Paragraph("Its exact parameters:"), Code(json_text(winner.nested_params))]
    favoured = chosen_by(standing.confirmation) if standing.confirmation else winner
    if favoured is not winner:
        remark = f"After the reruns, the trial to use is not this one, but {trial_label(favoured)}."
        blocks += [Paragraph(remark), *_command_blocks(results, favoured, source.words)]
    return Section("recipe", title, blocks)


def _command_blocks(results: Results, trial: StoredTrial, words: Sequence[str]) -> list[Block]:
    """The lines that train a trial again: a program's own, and trialwatch's."""
    blocks: list[Block] = []
    if line := training_command(results, trial):
        what = "its first repeat" if results.repeats > 1 else "it"
        blocks += _line_blocks(f"To train {what} again without trialwatch:", line)
    if with_a_file := words_with_a_file(results, words, trial):
        line = trialwatch_command(results, trial, with_a_file)
        blocks += _line_blocks("To train it again, and compare the two values:", line)
    study = results.study
    if isinstance(study, StudyFile) and (edits := edited_code(results, trial, study)):
        blocks.append(Paragraph(f"Since the trial, {'; '.join(edits)}. So its value may differ."))
        if of_the_copy := _words_of_the_kept_copy(results, trial):
            line = trialwatch_command(results, trial, of_the_copy)
            blocks += _line_blocks("To train it with the copy of the code that it ran:", line)
    return blocks


def _words_of_the_kept_copy(results: Results, trial: StoredTrial) -> list[str] | None:
    """For a trial whose code has been edited, the words that name the study by its kept copy."""
    if kept_file_of(results, launch_of(results, trial)) is None:
        return None
    return words_with_a_file(results, [str(results.study.output)], trial)


def _kept_code_text(results: Results, launch: LaunchRecord) -> str | None:
    """Where the copy is of the study file and the code that a launch ran, if one was kept."""
    copy = kept_file_of(results, launch)
    return _place_text(results, copy.parent) if copy else None


def _line_blocks(purpose: str, line: str) -> list[Block]:
    blocks: list[Block] = [Paragraph(purpose), Code(line)]
    return [*blocks, Paragraph(SECRETS_ARE_MASKED)] if MASK in line else blocks


def _place_text(results: Results, path: Path) -> str:
    """A path within the study's folder, in a form that stays true when that is handed on."""
    return f"{path.relative_to(results.study.output)}, in the study's folder"
