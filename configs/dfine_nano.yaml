# D-FINE-N, trained on COCO by its authors (Apache-2.0). This recipe has not been run with those weights.
_BASE_: bases/hf_detector.yaml
MODEL:
  ARGS: {pretrained: ustc-community/dfine-nano-coco}
INPUT:
  SIZE: 640
  TRAIN_TRANSFORMS: [resize, flip]
  TEST_TRANSFORMS: [resize]
SOLVER:
  IMS_PER_BATCH: 8
  BASE_LR: 2e-4
  BACKBONE_MULTIPLIER: 0.5
  WEIGHT_DECAY_NORM: 0
HOOKS:
  - {NAME: moving_average, ARGS: {decay: 0.993}}
