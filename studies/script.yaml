command: python ../examples/programs/plain.py --seed {seed} --save {directory}/last.pt
read: "epoch {epoch} | valid loss {val/loss} | accuracy {val/acc}"
resume: --resume
metric: val/loss
direction: minimize
best: {val/acc: maximize}
trials: 20
seed: 0
baseline: defaults  # those of its argparse
confirm: 3
space:
  lr: {low: 1e-4, high: 1e-1, log: true}
  width: {low: 16, high: 256, step: 16}
  amsgrad: [true, false]
switches: [amsgrad]
