# What the 1x recipes share: ResNet-50 with a feature pyramid, on COCO's standard schedule of 90,000 steps.
MODEL:
  BACKBONE:
    NAME: resnet50
    WEIGHTS: hf://timm/resnet50.a1_in1k
    FREEZE_AT: 2
    FROZEN_BN: true
  ANCHORS: {ARGS: {exact: true}}
DATASETS:
  TRAIN:
    - {NAME: detection, ARGS: {split: train}}
  TEST:
    - {NAME: detection, ARGS: {split: val}}
DATALOADER:
  FILTER_EMPTY_ANNOTATIONS: true
INPUT:
  MIN_SIZE_TRAIN: [640, 672, 704, 736, 768, 800]
  MAX_SIZE_TRAIN: 1333
  MIN_SIZE_TEST: 800
  MAX_SIZE_TEST: 1333
  TRAIN_TRANSFORMS: [resize_short_side, flip]
  TEST_TRANSFORMS: [resize_short_side]
SOLVER:
  IMS_PER_BATCH: 16
  # These weights are large, and SGD at 0.02 hardly moves them. MMDetection trains its own of this kind so.
  OPTIMIZER: adamw
  BASE_LR: 2e-4
  WEIGHT_DECAY: 0.05
  WEIGHT_DECAY_NORM: 0
  MAX_ITER: 90000
  LR_SCHEDULER: {NAME: multistep, ARGS: {milestones: [60000, 80000], gamma: 0.1}}
  WARMUP_ITERS: 1000
  WARMUP_FACTOR: 0.001
  CHECKPOINT_PERIOD: 2500
TEST:
  EVAL_PERIOD: 10000
  IMS_PER_BATCH: 1
