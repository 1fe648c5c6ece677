# A linear layer on the frozen backbone that config.yaml has trained.
OUTPUT_DIR: output/simclr_probe
MODEL:
  BACKBONE: {NAME: resnet18, WEIGHTS: output/simclr/model_final.pth, FREEZE_AT: 5}
DATASETS:
  TRAIN:
    - {NAME: cifar10, ARGS: {split: train}}
  TEST:
    - {NAME: cifar10, ARGS: {split: test}}
INPUT:
  SIZE: [32, 32]
SOLVER:
  IMS_PER_BATCH: 128
  OPTIMIZER: adam
  BASE_LR: 1e-2
  LR_SCHEDULER: cosine
  MAX_ITER: 400
TEST:
  EVAL_PERIOD: 400
  IMS_PER_BATCH: 250
