"""Makes a report and reads it back, with no browser."""

import html
import json
import re

from markdown_it import MarkdownIt

MARKDOWN = MarkdownIt("commonmark").enable(["table", "strikethrough"])


def page_markup(project, *words):
    """The page without its scripts."""
    file = project.run("report", *(words or ["study.yaml"])).stdout.strip()
    return (project.folder / file).read_text().partition("<script")[0]


def page_data(project):
    """The numbers behind the page's plots."""
    page = (project.folder / project.run("report", "study.yaml").stdout.strip()).read_text()
    return json.loads(page.partition(' id="data">')[2].partition("</script>")[0])


def appendix_markup(project, *words):
    """The appendix, rendered as HTML."""
    project.run("report", *(words or ["study.yaml"]), "-o", "appendix.md")
    return MARKDOWN.render((project.folder / "appendix.md").read_text())


def section(markup, title):
    """The markup under the heading that starts so."""
    return markup.partition(f"<h2>{title}")[2].partition("<h2>")[0]


def texts(markup, tag):
    """The text of each element with this tag."""
    found = re.findall(rf"<{tag}\b[^>]*>(.*?)</{tag}>", markup, re.DOTALL)
    return [html.unescape(re.sub("<[^>]*>", "", inner)).removesuffix("\n") for inner in found]


def rows(markup):
    """The cells of each row of the tables, headers first."""
    found = re.findall("<tr>(.*?)</tr>", markup, re.DOTALL)
    return [texts(row, "th") + texts(row, "td") for row in found]


def facts(markup):
    """The labelled facts, of the page or of the appendix."""
    of_the_page = zip(texts(markup, "dt"), texts(markup, "dd"), strict=True)
    return dict(of_the_page) | dict(item.split(": ", 1) for item in texts(markup, "li"))
