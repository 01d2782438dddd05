command: python ../examples/programs/hydra_app.py seed={seed} hydra.run.dir={directory}
arguments: hydra
metric: val/loss
direction: minimize
trials: 20
seed: 0
baseline:
  model: {width: 64}
  optimizer: {lr: 0.01, betas: [0.9, 0.999]}
space:
  model:
    width: {low: 16, high: 256, step: 16}
  optimizer:
    lr: {low: 1e-4, high: 1e-1, log: true}
    betas: [[0.9, 0.999], [0.8, 0.99]]
