objective: train.py:train
metric: val/loss
direction: minimize
trials: 3
seed: 0
checkpoint_every: 1
output: stored
enqueue:
  - {lr: 0.0625, layers: [8]}
  - {lr: 0.0625, layers: [8, 8]}
  - {lr: 1.0, layers: [8]}
  - {lr: 0.125, layers: [8]}
space:
  lr: {low: 0.01, high: 1.0, log: true}
  layers: [[8], [8, 8]]
  epochs: 4
