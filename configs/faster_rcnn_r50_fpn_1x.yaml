# Faster R-CNN with ResNet-50 and a feature pyramid, on the standard COCO schedule of 90,000 steps.
MODEL:
  NAME: faster_rcnn
  BACKBONE:
    NAME: resnet50
    WEIGHTS: hf://timm/resnet50.a1_in1k
    FREEZE_AT: 2
    FROZEN_BN: true
DATASETS:
  TRAIN:
    - {NAME: detection, ARGS: {split: train}}
  TEST:
    - {NAME: detection, ARGS: {split: val}}
INPUT:
  MIN_SIZE_TRAIN: [640, 672, 704, 736, 768, 800]
  MAX_SIZE_TRAIN: 1333
  MIN_SIZE_TEST: 800
  MAX_SIZE_TEST: 1333
  TRAIN_TRANSFORMS: [resize_short_side, flip]
  TEST_TRANSFORMS: [resize_short_side]
SOLVER:
  IMS_PER_BATCH: 16
  OPTIMIZER: {NAME: sgd, ARGS: {momentum: 0.9}}
  BASE_LR: 0.02
  WEIGHT_DECAY: 1e-4
  MAX_ITER: 90000
  LR_SCHEDULER: {NAME: multistep, ARGS: {milestones: [60000, 80000], gamma: 0.1}}
  WARMUP_ITERS: 1000
  WARMUP_FACTOR: 0.001
  CHECKPOINT_PERIOD: 2500
TEST:
  EVAL_PERIOD: 10000
  IMS_PER_BATCH: 1
