# Detectron2's Misc/cascade_mask_rcnn_R_50_FPN_1x, in every setting. It takes that model's weights.
_BASE_: mask_rcnn_r50_fpn_1x.yaml
MODEL:
  ARGS: {proposals: [2000, 1000]}
  ROI_STAGE: {NAME: cascade, ARGS: {mask_targets: polygons}}
