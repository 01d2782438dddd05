command: python train.py {config}
config: config.yaml
resume: --resume
metric: val/loss
direction: minimize
trials: 3
seed: 0
pruner: none
output: stored
enqueue: [{lr: 0.5}, {lr: 0.25}, {lr: 0.125}]
space:
  lr: {low: 0.1, high: 1.0}
  epochs: 4
  api_key: not-a-real-key-1
