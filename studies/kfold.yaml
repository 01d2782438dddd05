objective: ../examples/kfold.py:train
metric: val/acc
direction: maximize
repeats: 5  # one for each fold. A trial that falls behind the leader skips its other folds.
trials: 25
seed: 0
baseline: {c: 1.0, gamma: 1e-3}
space:
  c: {low: 1e-2, high: 1e3, log: true}
  gamma: {low: 1e-5, high: 1e-2, log: true}
