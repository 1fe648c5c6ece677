# Cascade Mask R-CNN with ResNet-50 and a feature pyramid, on the standard COCO schedule of 90,000 steps.
_BASE_: mask_rcnn_r50_fpn_1x.yaml
MODEL:
  ARGS: {proposals: [2000, 1000]}
  ROI_STAGE: {NAME: cascade, ARGS: {mask_targets: polygons}}
