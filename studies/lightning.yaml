objective: ../examples/lightning_digits.py:train
metric: val/loss
direction: minimize
best: {val/acc: maximize}
trials: 15
seed: 0
baseline: {lr: 0.01, width: 128}
space:
  lr: {low: 1e-3, high: 1e-1, log: true}
  width: [64, 128, 256]
