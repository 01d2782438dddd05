objective: ../examples/ddp.py:train
metric: val/loss
direction: minimize
ranks: 2
trials: 10
seed: 0
baseline: {lr: 0.01, width: 128}
space:
  lr: {low: 1e-4, high: 1e-1, log: true}
  width: [64, 128, 256]
