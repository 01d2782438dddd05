command: >
  python ../examples/programs/lightning_cli.py fit --seed_everything={seed}
  --trainer.default_root_dir={directory}
  --trainer.logger=CSVLogger --trainer.logger.save_dir={directory}
read: {csv: "**/metrics.csv"}
metric: val/loss
direction: minimize
trials: 15
seed: 0
baseline: defaults
space:
  model:
    lr: {low: 1e-3, high: 1e-1, log: true}
    width: [64, 128, 256]
