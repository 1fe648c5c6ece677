# Detectron2's COCO-Keypoints/keypoint_rcnn_R_50_FPN_1x, in every setting. It takes that model's weights.
_BASE_: faster_rcnn_r50_fpn_1x.yaml
MODEL:
  NAME: keypoint_rcnn
  ARGS: {proposals: [1500, 1000], drops_empty_first: false}
  ROI_BOX_LOSS: {NAME: smooth_l1, ARGS: {beta: 0.5}}
  ROI_KEYPOINT_HEAD: {MIN_KEYPOINTS_PER_IMAGE: 1}
INPUT:
  KEYPOINT_OFFSET: 0.5
