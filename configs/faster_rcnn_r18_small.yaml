# A light Faster R-CNN for a small dataset of boxes. It trains in minutes on a CPU.
_BASE_: bases/r18_small.yaml
MODEL:
  NAME: faster_rcnn
  BACKBONE: {FREEZE_AT: 1}  # its finest level comes from the first stage
  ARGS:
    anchor_scale: 4
    candidates: [500, 500]
    proposals: [300, 300]
    regions_per_image: 128
  RPN_MATCHER: {ARGS: {every_object: true}}
  ROI_BOX_HEAD: {NAME: two_fc, ARGS: {width: 256}}
