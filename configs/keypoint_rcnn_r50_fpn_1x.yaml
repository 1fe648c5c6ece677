# Keypoint R-CNN with ResNet-50 and a feature pyramid, on the standard COCO schedule of 90,000 steps.
_BASE_: faster_rcnn_r50_fpn_1x.yaml
MODEL:
  NAME: keypoint_rcnn
  ARGS: {proposals: [1500, 1000]}
  ROI_BOX_LOSS: {NAME: smooth_l1, ARGS: {beta: 0.5}}
  ROI_KEYPOINT_HEAD: {MIN_KEYPOINTS_PER_IMAGE: 1}
