"""The one rule for what is a secret. All that trialwatch stores or shows passes through it.

A secret is known in three ways: by its name (`names`), by its shape within a text, and by its
value, once it has been seen under such a name (both in `text`). `data` applies them to nested
values, and `logs` to what a trial prints.
"""
