"""Saves a run when an epoch closes, so that an interrupted trial ends as an undisturbed one would.

A resumed trial calls the training function again from its top, which builds the same objects. When
its loop begins, the checkpoint is loaded into them. The training's state is of two kinds:

- *Named* state is that of the objects in `run.epochs(n, model=model, …)`. It is saved whole, and
  `trialwatch._run.stateful` reads and loads it.
- *Unnamed* state is whatever else the loop changes: a running best, a scheduler, a count. When the
  loop begins, all that its variables lead to is noted, and a checkpoint holds what has changed
  since. What could not be saved comes back as a `LostOnResuming`, and using that starts the trial
  over. So a trial resumes exactly, or else is trained again.

The modules, in the order in which to read them:

- `checkpoints`: what the file holds, when it is written, and how a trial resumes or starts over.
- `unnamed_state`: finds the unnamed state, and saves and restores its changes, by the next three.
- `namespaces`: reads and sets the names in a frame, an object, a dict or a closure.
- `savers`: saves and restores what changes in place, such as a tensor or a random generator.
- `encoding`: turns a variable's new value into data that loads safely, and back.
"""
