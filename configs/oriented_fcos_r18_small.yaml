# A light FCOS for a small dataset of oriented boxes. It trains in minutes on a CPU.
_BASE_: bases/r18_small.yaml
MODEL:
  NAME: oriented_fcos
  NECK: {ARGS: {norm: group}}
  ORIENTED_HEAD: {NAME: oriented_towers, ARGS: {convs: 2}}
INPUT:
  TRAIN_TRANSFORMS: [resize_short_side, flip, rotate]
SOLVER:
  OPTIMIZER: {ARGS: {betas: [0.9, 0.95]}}
