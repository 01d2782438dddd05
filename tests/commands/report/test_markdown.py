import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.commands.report.reading import MARKDOWN, appendix_markup, rows, section, texts
from trialwatch._commands.report.blocks import Code, Facts, Headline, Paragraph, Table
from trialwatch._commands.report.markdown import _blocks_markdown
from trialwatch._core.text import printable

PIECES = [*"\\`*_[]()<>|&~#!-+.:=1a \n", "```", "<b>", "&amp;", "http://a.b", "---", "    "]


@given(st.lists(st.sampled_from(PIECES), min_size=1, max_size=8).map("".join).filter(str.strip))
def test_any_text_stays_text_in_every_block(text):
    table = Table([text, "b"], [[text, text]])
    blocks = [Paragraph(text), Headline(text), Facts({"a": text}), table, Code(text)]
    markup = MARKDOWN.render(_blocks_markdown(blocks))
    line = printable(text).strip()
    assert texts(markup, "p") == [line, line]
    assert texts(markup, "li") == [f"a: {line}"]
    assert rows(markup) == [[line, "b"], [line, line]]
    assert texts(markup, "pre") == [text]
    of_the_blocks = "p strong ul li table thead tbody tr th td pre code"
    assert set(re.findall(r"<(\w+)", markup)) == set(of_the_blocks.split())


def test_the_appendix_of_a_study_with_awkward_texts(finished):
    markup = appendix_markup(finished)
    assert "<img" not in markup and "\x1b" not in markup
    assert "<img src=x" in rows(section(markup, "The search space"))[2][1]
    assert (
        rows(section(markup, "Best trials"))[1][0] == finished.study().best_trial.user_attrs["uid"]
    )


@pytest.mark.parametrize("name", ["README.md", "notes.MARKDOWN"])
def test_it_replaces_only_its_own_file_and_only_if_that_is_unedited(finished, tmp_path, name):
    file = tmp_path / name
    for _ in range(2):
        finished.run("report", "study.yaml", "-o", file)
    for users_text in (file.read_text() + "\nWe also found…\n", "# My project\n"):
        file.write_text(users_text)
        assert "-o FILE" in finished.run("report", "study.yaml", "-o", file, status=2).stderr
        assert file.read_text() == users_text
