"""`trialwatch report`: a study as one HTML page that needs no network.

html.py         the command, which fills in the page's text and tables
plots.py        the numbers behind the plots, which go into the page as JSON
importances.py  each parameter's share of the variation in a metric
page.html       the page's template and styles
plots.js        draws the plots in the browser, with the copy of Plotly that the page carries
"""
