# Detectron2's COCO-Detection/faster_rcnn_R_50_FPN_1x, in every setting. It takes that model's weights.
_BASE_: ../bases/detectron2_r50_fpn_1x.yaml
MODEL:
  NAME: faster_rcnn
  ARGS: {proposals: [1000, 1000], drops_empty_first: false}
  RPN_BOX_LOSS: l1
  ROI_BOX_LOSS: l1
  ROI_POOLER: {ARGS: {aligned: true, samples: 0}}
  ROI_BOX_HEAD: {ARGS: {init: detectron2}}
