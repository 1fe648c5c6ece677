# A light FCOS for a small dataset of boxes. It trains in minutes on a CPU.
_BASE_: bases/r18_small.yaml
MODEL:
  NAME: fcos
  FCOS_HEAD: {NAME: fcos_towers, ARGS: {convs: 2}}
