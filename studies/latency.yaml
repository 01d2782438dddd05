objective: ../examples/latency.py:train
metric: [val/acc, latency_ms]
direction: [maximize, minimize]
trials: 30
seed: 0
baseline: {lr: 0.01, width: 128}
space:
  lr: {low: 1e-3, high: 1e-1, log: true}
  width: {low: 4, high: 1024, log: true}
