# A light FCOS for a small dataset of boxes. It trains in minutes on a CPU.
_BASE_: bases/r18_small.yaml
MODEL:
  NAME: fcos
  NECK: {ARGS: {norm: group}}
  FCOS_HEAD: {NAME: fcos_towers, ARGS: {convs: 2, first_distance: 4, signed: true}}
  FCOS_MATCHER: {ARGS: {every_object: true}}
SOLVER:
  OPTIMIZER: {ARGS: {betas: [0.9, 0.95]}}
