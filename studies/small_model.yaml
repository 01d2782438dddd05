objective: ../examples/small_model.py:train
metric: val/acc
direction: maximize
constraints: {parameters: {max: 2000}}
trials: 30
seed: 0
baseline: {lr: 0.01, width: 128}  # too large, but it shows what the limit costs
space:
  lr: {low: 1e-3, high: 1e-1, log: true}
  width: {low: 4, high: 1024, log: true, step: 2}
