# RF-DETR Nano, trained on COCO by Roboflow (Apache-2.0), with the settings that they give for small datasets.
# This recipe has not been run with those weights.
_BASE_: bases/hf_detector.yaml
MODEL:
  ARGS: {pretrained: Roboflow/rf-detr-nano}
INPUT:
  SIZE: 384
  TRAIN_TRANSFORMS: [resize_without_antialiasing, flip]
  TEST_TRANSFORMS: [resize_without_antialiasing]
SOLVER:
  IMS_PER_BATCH: 16
  MICRO_BATCH: 4
  LAYER_DECAY: 0.8
HOOKS:
  - {NAME: moving_average, ARGS: {decay: 0.993}}
