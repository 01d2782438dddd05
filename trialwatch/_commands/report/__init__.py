"""`trialwatch report`: a study as one HTML page that needs no network, or as a Markdown appendix.

The facts are gathered once, as sections of plain text, and each format writes those.

command.py      the command, which chooses the file and the format
source.py       the study as it is read: its ranking, its verdict and its launches
blocks.py       what a section is made of: paragraphs, tables and the like
contents.py     the sections that both formats have, from the next five modules
findings.py     the verdict and the reruns
reproducing.py  what trained the winner, and the lines that train it again
trials.py       the leaders, the other trials, and the failures
space.py        the search space
method.py       the budget, how the winner was chosen, and the packages' versions
launches.py     which launch's settings each trial ran under
markdown.py     writes the appendix
page.py         writes the page
page.html       the page's template and styles
plots.py        the numbers behind the plots, which go into the page as JSON
plots.js        draws the plots in the browser, with the copy of Plotly that the page carries
importances.py  each parameter's share of the variation in a metric; it lists its own modules
"""
