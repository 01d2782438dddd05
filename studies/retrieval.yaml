objective: ../examples/retrieval.py:train
metric: val/at5/i2t_recall
direction: maximize
trials: 20
seed: 0
baseline: {lr: 0.01, width: 128, temperature: 0.1}
space:
  lr: {low: 1e-4, high: 1e-1, log: true}
  width: [64, 128, 256]
  temperature: {low: 0.02, high: 0.5, log: true}
