# What Detectron2's R50-FPN 1x baselines share. benchmarks/agreement/detectron2_parity.py compares each setting with Detectron2's own.
MODEL:
  BACKBONE:
    NAME: resnet50
    ARGS: {stride_in_1x1: true, input_format: BGR}
    WEIGHTS: detectron2://ImageNetPretrained/MSRA/R-50.pkl
    FREEZE_AT: 2
    FROZEN_BN: true
  PIXEL_MEAN: [123.675, 116.28, 103.53]  # in RGB order, as always
  PIXEL_STD: [1, 1, 1]
  ANCHORS: {ARGS: {exact: true, sizes_first: true}}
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
  TRAIN_TRANSFORMS: [resize_shortest_edge, flip]
  TEST_TRANSFORMS: [resize_shortest_edge]
SOLVER:
  IMS_PER_BATCH: 16
  OPTIMIZER: {NAME: sgd, ARGS: {momentum: 0.9}}
  BASE_LR: 0.02
  WEIGHT_DECAY: 1e-4
  WEIGHT_DECAY_NORM: 0
  MAX_ITER: 90000
  LR_SCHEDULER: {NAME: multistep, ARGS: {milestones: [60000, 80000], gamma: 0.1}}
  WARMUP_ITERS: 1000
  WARMUP_FACTOR: 0.001
  PRECISION: fp32
  CHECKPOINT_PERIOD: 5000
TEST:
  EVAL_PERIOD: 90000
  IMS_PER_BATCH: 1
