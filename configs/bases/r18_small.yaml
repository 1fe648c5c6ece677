# What the small detection recipes share.
MODEL:
  BACKBONE:
    NAME: resnet18
    WEIGHTS: hf://timm/resnet18.a1_in1k
    FREEZE_AT: 2
  NECK: {NAME: fpn, ARGS: {channels: 64}}
DATASETS:
  TRAIN:
    - {NAME: detection, ARGS: {split: train}}
  TEST:
    - {NAME: detection, ARGS: {split: val}}
INPUT:
  MIN_SIZE_TRAIN: [320]
  MAX_SIZE_TRAIN: 533
  MIN_SIZE_TEST: 320
  MAX_SIZE_TEST: 533
  TRAIN_TRANSFORMS: [resize_short_side, flip]
  TEST_TRANSFORMS: [resize_short_side]
SOLVER:
  IMS_PER_BATCH: 4
  OPTIMIZER: adamw
  BASE_LR: 2e-3
  LR_SCHEDULER: cosine
  WARMUP_ITERS: 30
  MAX_ITER: 600
  CHECKPOINT_PERIOD: 100
TEST:
  EVAL_PERIOD: 300
  IMS_PER_BATCH: 4
