objective: ../examples/digits.py:train
metric: val/acc
direction: maximize
trials: 10
seed: 0
observers:
  - {name: ../examples/overfitting.py:StopOnOverfitting, largest_gap: 0.03}
baseline: {lr: 0.01, dropout: 0.0}
space:
  lr: {low: 5e-3, high: 5e-2, log: true}
  width: 128
  dropout: {low: 0.0, high: 0.3}
  weight_decay: 0.01
