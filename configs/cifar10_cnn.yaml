# A small CNN on CIFAR-10.
MODEL:
  NAME: cifar10_cnn
  PIXEL_MEAN: [125.3, 123.0, 113.9]
  PIXEL_STD: [63.0, 62.1, 66.7]
DATASETS:
  TRAIN:
    - {NAME: cifar10, ARGS: {split: train}}
  TEST:
    - {NAME: cifar10, ARGS: {split: test}}
INPUT:
  SIZE: [32, 32]
  TRAIN_TRANSFORMS: [flip]
SOLVER:
  IMS_PER_BATCH: 256
  OPTIMIZER: {NAME: sgd, ARGS: {momentum: 0.9}}
  BASE_LR: 0.001
  WEIGHT_DECAY: 1e-4
  MAX_EPOCHS: 10
TEST:
  IMS_PER_BATCH: 250
