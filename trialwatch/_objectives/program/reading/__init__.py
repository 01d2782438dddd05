"""Turns what a program prints and writes into the rows of its trial.

The way of a number, from top to bottom:

    lines       cuts each stream into lines
    forms/      finds the numbers in a line or a file, by one form of `read`
    printed     makes a `Reading` of each line: its numbers, its source and its count
    bars        keeps only the results among the many draws of a progress bar
    written     makes one of each record in a file
    context     places a value of the metric by the lines before it
    curve       decides whether it is a new row, or a conflict; `inner_loops` finds batches
    rows        gathers the other numbers into those rows
    refusals    explains a conflict, with a `read` from `suggestions` that avoids it

`reader.Reader` runs them all for one run of a program.
"""
