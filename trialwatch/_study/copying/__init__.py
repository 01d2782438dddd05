"""Makes the copy of the study file and of the code that a study's folder keeps.

The copy runs as it is: `trialwatch try runs/digits/kept-code/1/study.yaml --trial best`.

    launch_copy     The entry point: puts a launch's copy together, and has `kept` write it.
    layout          Where each file goes, so that the copies find one another as the originals did.
    study_data      The settings of the copy's study file, as plain data.
    study_text      That file's text: the user's own, with those settings in effect.
    object_source   Writes what a study was given as objects, as in a notebook, into a module.
    definitions     Finds the text that defined such an object.
    known_text      Says which of its strings may be written down.
    masked_source   Masks the secrets in a file, and leaves it valid in its language.
    named_literals  Finds Python's literals, and what the names around each say of it.
    secret_words    Tells the secrets among those from the words that the code needs.
"""
