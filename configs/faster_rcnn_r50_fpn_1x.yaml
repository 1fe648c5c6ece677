# Faster R-CNN with ResNet-50 and a feature pyramid, on the standard COCO schedule of 90,000 steps.
_BASE_: bases/r50_fpn_1x.yaml
MODEL:
  NAME: faster_rcnn
  ARGS: {proposals: [1000, 1000]}
  RPN_MATCHER: {ARGS: {every_object: true}}
  RPN_BOX_LOSS: l1
  ROI_BOX_LOSS: l1
  ROI_POOLER: {ARGS: {aligned: true, samples: 0}}
  ROI_BOX_HEAD: {ARGS: {init: detectron2}}
