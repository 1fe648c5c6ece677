# FCOS for oriented boxes, with ResNet-50 and a feature pyramid, on the standard COCO schedule of 90,000 steps.
_BASE_: bases/r50_fpn_1x.yaml
MODEL:
  NAME: oriented_fcos
INPUT:
  TRAIN_TRANSFORMS: [resize_short_side, flip, rotate]
SOLVER:
  BASE_LR: 1e-4
