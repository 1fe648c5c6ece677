# Detectron2's COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_1x, in every setting. It takes that model's weights.
_BASE_: faster_rcnn_r50_fpn_1x.yaml
MODEL:
  NAME: mask_rcnn
  ARGS: {proposals: [1000, 1000], drops_empty_first: false}
  ROI_STAGE: {ARGS: {mask_targets: polygons}}
  ROI_MASK_HEAD: {ARGS: {init: detectron2}}
