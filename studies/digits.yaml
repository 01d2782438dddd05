objective: ../examples/digits.py:train
metric: val/loss
direction: minimize
best: {val/acc: maximize}
trials: 40
seed: 0
baseline: {lr: 1e-3, width: 128, dropout: 0.0, weight_decay: 0.01}  # AdamW's defaults
confirm: 3
space:
  lr: {low: 1e-4, high: 1e-1, log: true}
  width: {low: 16, high: 256, step: 16}
  dropout: {low: 0.0, high: 0.5}
  weight_decay: {low: 1e-5, high: 1.0, log: true}
