seed: 0
epochs: 20
model:
  width: 64
optimizer:
  _target_: torch.optim.AdamW
  lr: 0.01
  betas: [0.9, 0.999]
