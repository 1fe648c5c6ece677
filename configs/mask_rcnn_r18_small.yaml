# A light Mask R-CNN for a small dataset of masks. It trains in minutes on a CPU.
_BASE_: faster_rcnn_r18_small.yaml
MODEL:
  NAME: mask_rcnn
  ARGS:
    anchor_scale: 4
    candidates: [500, 500]
    proposals: [300, 300]
    regions_per_image: 128
  ROI_MASK_HEAD: {NAME: conv_mask, ARGS: {convs: 2, channels: 64}}
