# Detectron2's COCO-Detection/retinanet_R_50_FPN_1x, in every setting. It takes that model's weights.
_BASE_: ../bases/detectron2_r50_fpn_1x.yaml
MODEL:
  NAME: retinanet
  ARGS: {whole_sizes: false, clips_before_nms: false, loss_momentum: 0.9}
  NECK: {ARGS: {extra: backbone}}
SOLVER:
  BASE_LR: 0.01
