# A small CNN on MNIST, for one epoch.
MODEL:
  NAME: mnist_cnn
  PIXEL_MEAN: [33.3285]  # 0.1307 and 0.3081, times 255
  PIXEL_STD: [78.5655]
DATASETS:
  TRAIN:
    - {NAME: mnist, ARGS: {split: train}}
  TEST:
    - {NAME: mnist, ARGS: {split: test}}
INPUT:
  SIZE: [28, 28]
SOLVER:
  IMS_PER_BATCH: 64
  OPTIMIZER: adam
  BASE_LR: 1e-3
  MAX_EPOCHS: 1
TEST:
  IMS_PER_BATCH: 250
LOG_INTERVAL: 100
