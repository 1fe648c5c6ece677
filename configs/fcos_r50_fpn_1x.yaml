# FCOS with ResNet-50 and a feature pyramid, on the standard COCO schedule of 90,000 steps.
_BASE_: bases/r50_fpn_1x.yaml
MODEL:
  NAME: fcos
  FCOS_HEAD: {ARGS: {first_distance: 1, signed: true}}
  FCOS_MATCHER: {ARGS: {every_object: true}}
SOLVER:
  BASE_LR: 1e-4
