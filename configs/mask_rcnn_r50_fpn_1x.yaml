# Mask R-CNN with ResNet-50 and a feature pyramid, on the standard COCO schedule of 90,000 steps.
_BASE_: faster_rcnn_r50_fpn_1x.yaml
MODEL:
  NAME: mask_rcnn
  ARGS: {proposals: [1000, 1000]}
  ROI_STAGE: {ARGS: {mask_targets: polygons}}
  ROI_MASK_HEAD: {ARGS: {init: detectron2}}
