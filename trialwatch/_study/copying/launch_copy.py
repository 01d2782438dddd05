"""Puts together the copy that a launch leaves in its study's folder.

    keep_copy(current).record.study_file  # "kept-code/1/study.yaml"

1. `StudyData` turns the study's objects into references.
2. `Layout` places the files that the fingerprint has read, and those of a sampler or a pruner.
3. `study_text` writes the study file.
4. The secrets are masked in all of them.
"""

import os
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from trialwatch._config.study_file import StudyFile
from trialwatch._core.errors import describe_error
from trialwatch._core.files import DEFAULT_MODE, PRIVATE_MODE, mode_of_a_copy
from trialwatch._core.serialization import as_stored
from trialwatch._study import kept
from trialwatch._study.changes import CurrentSetup
from trialwatch._study.code.fingerprint import OBJECTIVE, code_of_the_search, name_in_reference
from trialwatch._study.code.source_file import YAML_SUFFIXES, SourceFile, parse_file
from trialwatch._study.copying.layout import Layout
from trialwatch._study.copying.masked_source import masked_files
from trialwatch._study.copying.study_data import CODE_MODULE, DATA_MODULE, StudyData
from trialwatch._study.copying.study_text import as_comment, study_text
from trialwatch._study.kept import CopyRecord, KeptFile


class Kept(NamedTuple):
    """What `keep_copy` has done."""

    record: CopyRecord | None  # None if it has kept no copy
    warnings: list[str]


def keep_copy(current: CurrentSetup, only_new_code: bool = False) -> Kept:
    """Keep a launch's copy. With `only_new_code`, another study file alone is no reason to.

    A copy that fails is a warning: it looks into the user's objects, and no trial needs it.
    """
    try:
        copy = LaunchCopy(current)
        if only_new_code and copy.is_code_kept():
            return Kept(None, [])
        return Kept(copy.write(), [])
    except Exception as error:
        cause = describe_error(error)
        return Kept(None, [f"The study's folder keeps no copy of this launch's code: {cause}"])


class LaunchCopy:
    """The files of one launch's copy, by their places in it. Nothing is written until `write`."""

    def __init__(self, current: CurrentSetup) -> None:
        study = current.study
        self._current = current
        self._data = StudyData(study)
        search = code_of_the_search(study)
        files = [*current.code.files]
        files += [file for file in search.read_all() if file.path not in current.code.contents]
        self._layout = Layout(study, files, gathers_modules=self._data.module is not None)
        any_copy = kept.folder_of_copies(study.output) / "1"  # paths from each are the same
        self._settings = self._data.for_copy(self._layout, any_copy)
        self._study_file = self._layout.free_place(_name_of_study_file(study))

        read = search.contents | current.code.contents
        text = study_text(study.document.text, self._settings)
        originals = {self._study_file: KeptFile(text.encode(), _mode_of_study_file(study))}
        for path, place in self._layout.places.items():
            originals[place] = KeptFile(read[path], mode_of_a_copy(path))
        if self._data.module is not None:
            # It is private, as nothing tells who may read the notebook.
            module = KeptFile(self._data.module.text(DATA_MODULE).encode(), PRIVATE_MODE)
            originals[self._layout.study_folder / f"{CODE_MODULE}.py"] = module
        self._files = self._masked(originals)

    def write(self) -> CopyRecord:
        """Write the copy, unless the folder has it already, and return what to store of it."""
        output = self._current.study.output
        study_file = kept.write_copy(output, self._files) / self._study_file
        return CopyRecord(
            study_file=str(study_file.relative_to(output)),
            digests=self._differing_digests(),
            settings=self._differing_settings(),
            entry=self._differing_entry(),
        )

    def is_code_kept(self) -> bool:
        """Whether some copy has this code, whatever its study file says."""
        code = {place: file for place, file in self._files.items() if place != self._study_file}
        return kept.find_copy(self._current.study.output, code) is not None

    def _masked(self, originals: dict[Path, KeptFile]) -> dict[Path, KeptFile]:
        """The files without their secrets. The study file gains remarks on what the copy lacks."""
        unmasked = {place: file.content for place, file in originals.items()}
        secrets: set[str] = set()
        has_masks = self._masked_beforehand(secrets)
        contents = masked_files(unmasked, secrets)
        remarks = list(self._data.remarks)
        with_secrets = [
            place.name
            for place in originals
            if place in has_masks or contents[place] != unmasked[place]
        ]
        if with_secrets:
            remarks.append(f"Secrets are masked as *** in {', '.join(with_secrets)}.")
        if self._data.module and self._data.module.data:
            names = ", ".join(self._data.module.data)
            remarks.append(f"To train, define {names} in {DATA_MODULE}.py: see {CODE_MODULE}.py.")
        if remarks:
            contents[self._study_file] += ("\n" + as_comment("\n".join(remarks))).encode()
        return {place: KeptFile(contents[place], file.mode) for place, file in originals.items()}

    def _masked_beforehand(self, secrets: set[str]) -> set[Path]:
        """The files that were written with masks. `secrets` gains those of the study file."""
        places = set()
        original = {Path("study.yaml"): (self._current.study.document.text or "").encode()}
        if masked_files(original, secrets) != original:
            places.add(self._study_file)
        if self._data.module and self._data.module.has_masks:
            places.add(self._layout.study_folder / f"{CODE_MODULE}.py")
        return places

    # Where the copy's fingerprint differs from that of what ran

    def _differing_digests(self) -> dict[str, list[Any]]:
        code = self._current.code
        pairs = {file.name: [self._digest_in_copy(file), file.digest] for file in code.files}
        if OBJECTIVE in code.digests and self._data.is_exact:
            name = name_in_reference(self._settings["objective"])
            pairs[OBJECTIVE] = [name, code.digests[OBJECTIVE]]
        return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}

    def _differing_settings(self) -> dict[str, list[Any]]:
        written = self._current.study.document.data
        return {
            key: [as_stored(self._settings[key]), setting]
            for key, setting in self._current.code_settings.items()
            if key in ("command", "config") and self._settings[key] != written[key]
        }

    def _differing_entry(self) -> list[str | None]:
        place = self._place_of_objective
        if place is None or place not in self._files or not self._data.is_exact:
            return []
        entry = parse_file(place, self._files[place].content, is_script=False).digest
        return [] if entry == self._current.code.entry else [entry, self._current.code.entry]

    @cached_property
    def _place_of_objective(self) -> Path | None:
        """The file in the copy that defines the objective, as far as its reference tells."""
        where = self._settings.get("objective", "").rpartition(":")[0].strip()
        if not where:
            return None
        file = where if where.endswith(".py") else f"{where.replace('.', '/')}.py"
        return Path(os.path.normpath(self._layout.study_folder / file))

    def _digest_in_copy(self, file: SourceFile) -> str:
        """A file's digest in the copy, where a script that defines the objective is imported."""
        place = self._layout.places[file.path]
        content = self._files[place].content
        is_script = file.is_script and place != self._place_of_objective
        if content == self._current.code.contents[file.path] and is_script == file.is_script:
            return file.digest
        return parse_file(place, content, is_script).digest


def _name_of_study_file(study: StudyFile) -> str:
    """The original's name, if that is a YAML file's: the copy has comments, so it is no JSON."""
    path = study.document.path
    return path.name if path and path.suffix.lower() in YAML_SUFFIXES else "study.yaml"


def _mode_of_study_file(study: StudyFile) -> int:
    """A mapping has no mode, and holds no more than the database does."""
    path = study.document.path
    return mode_of_a_copy(path) if path else DEFAULT_MODE
